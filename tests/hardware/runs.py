"""Training runs that start on a physical GPU, and go on wherever they are loaded.

The files in tests/data/gpu name these classes, and hold what these methods gave there.
"""

import numpy as np
import torch
from torch import nn

import gpupickle

X = np.random.RandomState(0).normal(size=(16, 6)).astype("float32")
Y = (X[:, 0] + X[:, 1] > 0).astype("int64")


def trained(cls):
    torch.manual_seed(0)
    run = cls()
    for _ in range(3):
        run.step()
    return run


def future(run):
    """Predictions now, and after one more step."""
    now = run.predict()
    run.step()
    return np.array([now, run.predict()])


class Net(nn.Module):
    """Three kinds of cuDNN layer."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(1, 4, 3, bias=False), nn.BatchNorm1d(4), nn.Tanh())
        self.rnn = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        exact = {"enabled": True, "deterministic": True, "allow_tf32": False}
        with torch.backends.cudnn.flags(**exact):
            return self.head(self.rnn(self.features(x[:, None]))[0][:, -1]).softmax(-1)


class Dense(nn.Sequential):
    """A net for FSDP2, under which cuDNN's flat copy of an LSTM's weights would go stale."""

    def __init__(self):
        super().__init__(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2), nn.Softmax(-1))


class Torch:
    def __init__(self, wrap=lambda module: module, net=Net, **options):
        self.device = "cuda"
        self.model = wrap(net().cuda())
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05, eps=1e-3, **options)

    def outputs(self, training):
        return self.model.train(training)(torch.from_numpy(X).to(self.device))

    def loss(self):
        self.optimizer.zero_grad()
        return nn.functional.nll_loss(self.outputs(True).log(), torch.tensor(Y, device=self.device))

    def step(self):
        self.loss().backward()
        self.optimizer.step()

    def predict(self):
        return self.outputs(False).tolist()


class Fused(Torch):
    def __init__(self):
        super().__init__(fused=True)


class Capturable(Torch):
    def __init__(self):
        super().__init__(capturable=True)


class Parallel(Torch):
    def __init__(self):
        super().__init__(nn.DataParallel)


class Scaled(Torch):
    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cuda", growth_interval=2)

    def step(self):
        self.scaler.scale(self.loss()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Skorch:
    def __init__(self):
        import skorch
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        options = {"optimizer__momentum": 0.9, "train_split": None, "max_epochs": 1, "verbose": 0}
        net = skorch.NeuralNetClassifier(Net, lr=0.5, device="cuda", **options)
        self.pipeline = make_pipeline(StandardScaler(), net).fit(X, Y)

    def step(self):
        self.pipeline[-1].partial_fit(self.pipeline[0].transform(X), Y)

    def predict(self):
        return self.pipeline.predict_proba(X).tolist()


class CuPy:
    """A linear model behind one sparse matrix of each format."""

    def __init__(self):
        import cupy
        from cupyx.scipy import sparse

        band = sparse.dia_matrix((cupy.asarray(X[:2] / 2 + 1), cupy.asarray([0, 1])), shape=(6, 6))
        self.mixers = [band, band.tocoo(), band.tocsr(), band.tocsc()]
        self.weights = cupy.zeros((6, 2), "float32", order="F")
        self.column = self.weights[:, 1]

    def features(self):
        x = np.asarray(X, like=self.weights)
        return sum((mixer @ x.T).T for mixer in self.mixers) / 4

    def step(self):
        x, y = self.features(), np.asarray(np.eye(2, dtype="float32")[Y], like=self.weights)
        self.weights -= 0.01 * x.T @ (x @ self.weights - y)

    def predict(self):
        return (self.features() @ self.weights).tolist()


class Jax:
    def __init__(self):
        import jax

        self.key, first = jax.random.split(jax.random.key(0))
        self.params = {"w": jax.random.normal(first, (6, 2)), "b": jax.numpy.zeros(2, "bfloat16")}

    def outputs(self, params, x):
        return (x[:, :, None] * params["w"]).sum(1) + params["b"]

    def step(self):
        import jax

        self.key, dropout = jax.random.split(self.key)
        x = X * jax.random.bernoulli(dropout, 0.8, X.shape)
        slopes = jax.grad(lambda p: ((self.outputs(p, x) - np.eye(2)[Y]) ** 2).mean())(self.params)
        self.params = jax.tree.map(lambda p, slope: p - 0.125 * slope, self.params, slopes)

    def predict(self):
        return self.outputs(self.params, X).tolist()


class PortableTorch(gpupickle.PortableNet, Capturable):
    pass


class PortableCuPy(gpupickle.PortableNet, CuPy):
    pass


class PortableJax(gpupickle.PortableNet, Jax):
    pass


PLAIN = [Torch, Fused, Capturable, Parallel, Scaled, Skorch, CuPy, Jax]
PORTABLE = [PortableTorch, PortableCuPy, PortableJax]
