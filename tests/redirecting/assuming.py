"""Ways in which a model assumes a GPU: how each is made on one, and how it doubles its input."""

import functools
import importlib
import types

import numpy as np
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

import gpupickle
from tests.redirecting import nets

DEVICE = torch.device("cuda")
CONFIG = {"device": "cuda:0"}


class Holder(gpupickle.PortableNet):
    def __init__(self, model):
        self.model = model


class Mixed(gpupickle.PortableNet, nets.Net):
    pass


class Rebuilding(gpupickle.PortableNet):
    portable_exclude = ("factor",)

    def portable_rebuild(self):
        self.factor = torch.tensor(2.0).cuda()

    def predict(self, x):
        return x * self.factor


class Configured:
    """Nothing but a setting says that it wants a GPU."""

    def __init__(self):
        self.args = types.SimpleNamespace(device="cuda:0")

    def predict(self, x):
        return 2 * x.to(self.args.device)


class ByGlobals:
    def predict(self, x):
        return 2 * x.to(DEVICE)


class ByConfig:
    def predict(self, x):
        return 2 * x.to(CONFIG["device"])


class ByHelper:
    def predict(self, x):
        return nets.double(x)


class ByDefault:
    def predict(self, x, where="cuda"):
        return 2 * x.to(where)


class ByClass:
    where = "cuda:1"

    def predict(self, x):
        return 2 * x.to(self.where)


class Unseen(nn.Module):
    """Nothing but its weights say so."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return x.to("".join("cuda")[::-1][::-1]) * self.weight


class Functional:
    def __init__(self):
        self.act, self.steps = nets.double, [functools.partial(nets.by_default)]
        self.bound = nets.Net().predict

    def closure(self):
        return lambda x: 2 * x.cuda()

    def lazily(self, rows):
        return map(nets.double, rows)


class Computed:
    @property
    def two(self):
        return torch.tensor(2.0, device="cuda")

    @functools.cached_property
    def one(self):
        return torch.tensor(1.0).cuda()


class Importing:
    def predict(self, x):
        import cupy

        return (2 * cupy.asarray(x)).get()


class Getting:
    """It has CuPy's arrays, and never names CuPy."""

    def __init__(self, factor):
        self.factor = factor

    def predict(self, x):
        return x.numpy() * self.factor.get()


def to_gpu(module, inputs):
    return 2 * inputs[0].cuda()


def hooked():
    model = nn.Sequential(nn.Identity())
    model[0].register_forward_pre_hook(to_gpu)
    return model


def skorch_net():
    import skorch

    net = skorch.NeuralNetRegressor(nets.Net, device="cuda")
    return net.initialize()


def pipeline():
    return make_pipeline(FunctionTransformer(np.asarray), nets.Estimator()).fit(np.ones((1, 2)))


def cupy_net(name):
    return getattr(importlib.import_module("tests.redirecting.cupy_nets"), name)()


def getting():
    return Getting(importlib.import_module("cupy").asarray(np.float32([2])))


def call(model, x):
    return model(x)


def predict(model, x):
    return model.predict(x)


def on_gpu(cls):
    return lambda: cls().cuda()


CASES = {
    "cuda() in forward": (on_gpu(nets.Net), call),
    "saved from the host": (nets.Net, call),
    "the mixin": (on_gpu(Mixed), call),
    "rebuilt by the mixin": (Rebuilding, predict),
    "cuda() in __setstate__": (on_gpu(nets.Restoring), call),
    "tensor types": (on_gpu(nets.Typed), call),
    "weights alone": (on_gpu(Unseen), call),
    "a setting": (Configured, predict),
    "a global device": (ByGlobals, predict),
    "a global config": (ByConfig, predict),
    "a helper in another module": (ByHelper, predict),
    "a default argument": (ByDefault, predict),
    "a class attribute": (ByClass, predict),
    "slots": (nets.Frozen, predict),
    "a decorator": (nets.Decorated, predict),
    "DataParallel": (lambda: nn.DataParallel(nets.Net().cuda()), call),
    "a stock root": (lambda: nn.Sequential(nets.Net()).cuda(), lambda m, x: m.cuda()(x)),
    "a part": (lambda: nn.Sequential(nets.Net()).cuda(), lambda m, x: m[0].to("cuda")(x)),
    "a hook": (hooked, call),
    "a checkpoint": (lambda: {"net": nets.Net().cuda()}, lambda m, x: m["net"](x)),
    "a Pipeline": (pipeline, predict),
    "a function in a Pipeline": (
        lambda: make_pipeline(FunctionTransformer(nets.double)),
        lambda m, x: m.transform(x),
    ),
    "skorch": (skorch_net, predict),
    "a held function": (Functional, lambda m, x: m.act(x)),
    "a held partial": (Functional, lambda m, x: m.steps[0](x)),
    "a held method": (Functional, lambda m, x: m.bound(x)),
    "a returned closure": (Functional, lambda m, x: m.closure()(x)),
    "a returned map": (Functional, lambda m, x: list(m.lazily(x))),
    "properties": (Computed, lambda m, x: x * m.two * m.one),
    "a generator": (on_gpu(nets.Net), lambda m, x: list(m.generate(x))),
    "an executor": (on_gpu(nets.Net), lambda m, x: m.predict_on_a_thread(x)),
    "a thread": (nets.Threaded, lambda m, x: m.in_thread(x)),
    "CuPy in a method": (Importing, predict),
    "CuPy's get()": (getting, predict),
    **{
        f"CuPy at the top: {name}": (functools.partial(cupy_net, name), predict)
        for name in ("Dense", "Sparse", "Settings", "Mixed")
    },
}
