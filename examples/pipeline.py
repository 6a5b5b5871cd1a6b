"""A scikit-learn Pipeline with a CuPy model in it, saved and loaded by plain joblib.

python examples/pipeline.py fit pipeline.joblib        # on a machine with a GPU
python examples/pipeline.py predict pipeline.joblib    # on any machine, with or without CuPy
"""

import sys

import joblib
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpupickle import PortableNet


class RandomFeatureNet(PortableNet, ClassifierMixin, BaseEstimator):
    """One random hidden layer, and an output layer that least squares fits."""

    def __init__(self, hidden=32):
        self.hidden = hidden

    def fit(self, x, y):
        import cupy  # here, so that a machine that only predicts need not have it

        self.classes_, labels = np.unique(y, return_inverse=True)
        first = np.random.default_rng(0).normal(0, 0.5, (x.shape[1], self.hidden))
        targets = np.eye(len(self.classes_))[labels]
        second = np.linalg.lstsq(np.tanh(x @ first), targets, rcond=1e-3)[0]
        self.layers_ = [cupy.asarray(first), cupy.asarray(second)]
        return self

    def predict(self, x):
        first, second = self.layers_
        x = np.asarray(x, like=first)  # the weights say which array module to use
        return self.classes_[(np.tanh(x @ first) @ second).argmax(axis=1).tolist()]


if __name__ == "__main__":
    command, path = sys.argv[1:]
    x, y = load_iris(return_X_y=True)
    if command == "fit":
        joblib.dump(make_pipeline(StandardScaler(), RandomFeatureNet()).fit(x, y), path)
    else:
        print(f"accuracy: {joblib.load(path).score(x, y):.2f}")
