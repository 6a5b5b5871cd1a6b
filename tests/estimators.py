"""Estimators that every test process can import. None needs a framework until it is fitted."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from gpupickle import PortableNet

X = np.random.default_rng(0).normal(size=(60, 4)).astype("float32")
Y = (X[:, 0] + X[:, 1] > 0).astype("int64")


def _placed(values, library):
    if library == "cupy":
        import cupy

        return cupy.asarray(values)
    if library == "jax":
        import jax

        return jax.device_put(values)
    return values


class Ridge(PortableNet, ClassifierMixin, BaseEstimator):
    """Fitted on the host, since the simulator runs no kernels, and then moved."""

    def __init__(self, alpha=1.0, library="numpy"):
        self.alpha, self.library = alpha, library

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        gram = x.T @ x + self.alpha * np.eye(x.shape[1], dtype=x.dtype)
        weights = np.linalg.solve(gram, x.T @ (2 * y - 1).astype(x.dtype))
        self.layers_ = [{"w": _placed(weights, self.library)}]
        return self

    def decision_function(self, x):
        weights = self.layers_[0]["w"]
        return x @ np.asarray(weights.get() if hasattr(weights, "get") else weights)

    def predict(self, x):
        return self.classes_[(self.decision_function(x) > 0).astype(int)]
