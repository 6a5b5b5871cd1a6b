"""Every kind of object in which people keep a `device`, for any test process to import."""

import argparse
import dataclasses
import functools
import io
import types
import typing

import pydantic
import torch

import gpupickle
from tests import models
from tests.support.savers import torch_saved


class Pydantic(pydantic.BaseModel, frozen=True):
    label: str
    device: str


class PydanticExtra(pydantic.BaseModel, extra="allow"):
    label: str


class Named(typing.NamedTuple):
    label: str
    device: str


@dataclasses.dataclass(frozen=True)
class Frozen:
    label: str
    device: str


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlotted:
    label: str
    device: str


@dataclasses.dataclass(slots=True)
class Slotted:
    label: str
    device: str


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class DotDict(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class OwnState:
    def __init__(self, label, device):
        self.label, self.device = label, device

    def __getstate__(self):
        return self.label, self.device

    def __setstate__(self, state):
        self.label, self.device = state


class OwnReduction(OwnState):
    def __reduce__(self):
        return OwnReduction, (self.label, self.device)


def namespace(**fields):
    return types.SimpleNamespace(**fields)


def partial(**fields):
    return functools.partial(namespace, **fields)


KINDS = [
    *(Pydantic, PydanticExtra, Named, Frozen, FrozenSlotted, Slotted, AttrDict, DotDict),
    *(OwnState, OwnReduction, argparse.Namespace, namespace, partial),
]


class Holder:
    """Has its parts before and after its weight, since a reader meets them in that order."""

    def __init__(self, make):
        self.before = make()
        self.weight = torch.ones(2).cuda()
        self.after = make()


class PortableHolder(gpupickle.PortableNet, Holder):
    pass


class Blobbed(torch.nn.Module):
    """Keeps its weights in the bytes of ``torch.save``, as many a wrapper does."""

    def __init__(self, device):
        super().__init__()
        self.device, self.line = device, models.MLP().to(device)

    def forward(self, x):
        return self.line(x.to(self.device))

    def __getstate__(self):
        return {"device": self.device, "blob": torch_saved(self.line)}

    def __setstate__(self, state):
        super().__init__()
        self.device = state["device"]
        self.line = torch.load(io.BytesIO(state["blob"]), weights_only=False)


class Model:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def predict(self, x):
        return x
