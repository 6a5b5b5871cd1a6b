"""Models that assume a GPU. Each doubles its input."""

import abc
import dataclasses
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import joblib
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


def by_default(x, make=torch.cuda.FloatTensor, *, kind=torch.cuda.DoubleTensor):
    return 2 * make(x.tolist()).type(kind)


class Defaults:
    @torch.no_grad()
    def predict(self, x, make=torch.cuda.FloatTensor):
        return 2 * make(x.tolist())


class timed:
    """A decorator that is a class."""

    def __init__(self, function):
        self.function = function

    def __get__(self, obj, cls=None):
        return self if obj is None else types.MethodType(self, obj)

    def __call__(self, *args):
        return self.function(*args)


class Decorated:
    @timed
    def predict(self, x):
        return 2 * x.cuda()


class Threaded:
    def in_executor(self, x, pool):
        return torch.stack(list(pool.map(double, x)))

    def in_joblib(self, x):
        return torch.stack(joblib.Parallel(2, prefer="threads")(map(joblib.delayed(double), x)))

    def in_thread(self, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(double(x)))
        thread.start()
        thread.join()
        return results[0]


class Growing:
    def fit(self):
        self.part_ = Plugin()
        return self
