"""skorch nets that every test process can import."""

import skorch
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpupickle
from tests import models
from tests.estimators import X, Y


class PortableClassifier(gpupickle.PortableNet, skorch.NeuralNetClassifier):
    pass


def fitted_pipeline(cls=PortableClassifier, instance=False, device="cpu"):
    """Trained on the CPU, since the simulator runs no kernels, and then moved to `device`."""
    module = models.MLP() if instance else models.MLP
    net = cls(module, optimizer=torch.optim.Adam, lr=0.05, max_epochs=2, verbose=0)
    pipeline = make_pipeline(StandardScaler(), net).fit(X, Y)
    net.device = device
    net.module_.to(device)
    models.follow_parameters(net.optimizer_)
    return pipeline


def predictions(pipeline):
    """Now, and after two more epochs."""
    before = pipeline.predict_proba(X).tolist()
    pipeline[-1].partial_fit(pipeline[0].transform(X), Y)
    return before, pipeline.predict_proba(X).tolist(), len(pipeline[-1].history)
