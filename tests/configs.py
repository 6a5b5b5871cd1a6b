"""Every kind of object in which people keep a `device`, for any test process to import."""

import argparse
import dataclasses
import functools
import types
import typing

import pydantic
import torch

import gpupickle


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
