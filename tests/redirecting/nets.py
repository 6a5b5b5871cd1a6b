"""Models that assume a GPU. Each doubles its input."""

import abc
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import torch
from sklearn.base import BaseEstimator
from torch import nn

FloatTensor = torch.cuda.FloatTensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.use_cuda = True

    def forward(self, x):
        return (x.cuda() if self.use_cuda else x) * self.weight

    def predict(self, x):
        return self(x.cuda())

    def predict_on_a_thread(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.predict, x).result()

    def generate(self, x):
        for item in x:
            yield self(item)

    @property
    def zero(self):
        return torch.zeros((), device="cuda")

    @staticmethod
    def prepare(x):
        return x.cuda()


class Parked(Net):
    def __init__(self):
        super().__init__()
        self.device, self.config = "cuda", {"device": "cuda:1"}

    def forward(self, x):
        return x.to(self.device).to(self.config["device"]) * self.weight


class Typed(Net):
    Long = torch.cuda.LongTensor

    def __init__(self):
        super().__init__()
        self.Tensor = torch.cuda.DoubleTensor

    def forward(self, x):
        twice = FloatTensor(x.tolist()) + self.Tensor(x.tolist())
        return (twice * self.Long([1])).type(FloatTensor)


class Restoring(Net):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.cuda()


class Scriptable(nn.Module):
    def forward(self, x):
        return x * torch.full((1,), 2.0, device="cuda")


class Estimator(BaseEstimator):
    def __init__(self, device="cuda"):
        self.device = device

    def fit(self, x, y=None):
        self.factor_ = torch.tensor(2.0).to(self.device)
        return self

    def transform(self, x):
        return torch.as_tensor(x, device="cuda") * self.factor_

    predict = transform


class Registered(abc.ABC):
    subclasses = []  # noqa: RUF012

    def __init_subclass__(cls, *, label):
        cls.subclasses.append(label)

    @abc.abstractmethod
    def predict(self, x): ...


class Plugin(Registered, label="plugin"):
    def predict(self, x):
        return 2 * x.cuda()


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    factor: int = 2

    def predict(self, x):
        return self.factor * x.cuda()


def double(x):
    return 2 * x.cuda()


def has_gpu():
    return torch.cuda.is_available()
