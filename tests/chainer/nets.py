"""A Chainer model that every test process can import."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from gpupickle import PortableNet

X = np.linspace(-1, 1, 24, dtype="float32").reshape(6, 4) ** 3


class Plain(chainer.Chain):
    def __init__(self, seed=0):
        super().__init__()
        np.random.seed(seed)
        with self.init_scope():
            self.first = chainer.ChainList(L.Linear(4, 3), L.BatchNormalization(3))
            self.second = L.Linear(3, 2)

    def forward(self, x):
        return self.second(F.relu(self.first[1](self.first[0](x))))


class Portable(PortableNet, Plain):
    pass


def step(model, optimizer):
    optimizer.update(lambda: F.sum(model(X) ** 2))


def trained(cls=Portable):
    model = cls()
    model.optimizer = chainer.optimizers.Adam(0.1).setup(model)
    step(model, model.optimizer)
    return model


def on_two_gpus(cls=Portable):
    model = trained(cls)
    model.first.to_device("@cupy:0")
    model.second.to_device("@cupy:1")
    for parameter in model.params():
        parameter.update_rule._init_states(parameter)  # as an update there would move its moments
    return model


def places(model):
    arrays = model.first[0].W.array, model.first[1].avg_mean, model.second.W.array
    devices = [*map(chainer.backend.get_device_from_array, arrays), model.second.device]
    return [device.name for device in devices]


def future(model):
    """Predictions now and after one more step. The simulator runs no kernels, hence the CPU."""
    model.to_device("@numpy")
    with chainer.using_config("train", False):
        now = model(X).array.tolist()
    step(model, model.optimizer)
    return now, model(X).array.tolist()
