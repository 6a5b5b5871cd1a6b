"""Recipes: what a reducer may return in place of a value, to say how it is made on loading."""

import operator
from typing import Any, NamedTuple


class DeviceValue(NamedTuple):
    """A value that depends on where arrays are placed.

    A plain unpickler gets `on_host`. Ours passes it, with `device` and `extra`, to the
    `NameRule.bind` of `kind`. Those two must be plain data, and `kind` must begin with the name
    of its library, as "torch.device" does.
    """

    on_host: Any
    kind: str
    device: str
    extra: Any = None

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)


def pick() -> None:
    """Holds the memo slot of the function with which a reader resolves a `DeviceValue`."""


class Name:
    """A class or function that is written by name, without being imported."""

    def __init__(self, module: str, qualname: str) -> None:
        self.module = module
        self.qualname = qualname

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)


class Call:
    """A call that is made on loading."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.reduced = function, args

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)


GETITEM = Name("_operator", "getitem")
IGNORE = Name("_operator", "is_")  # a state setter for a state that has done its work by then


def first(value: Any, *others: Any) -> Call:
    """Loads as `value`, after the `others` have been loaded too."""
    return GETITEM((value, *others), 0)


def prepared(value: Any, *calls: Call) -> Call:
    """Loads as `value`, after some calls have worked on it. `convert` keeps those calls."""
    return Name("builtins", "dict.get")({0: value, 1: calls}, 0)


class DeviceText(str):
    """A string in a device attribute. It follows the arrays if its kind of device held one."""

    __slots__ = ()


_REMEMBERED = "gpupickle: saved from a device"


def remembered(on_host: Any, kind: str, device: str) -> tuple[Any, ...]:
    """A reduce tuple for any pickler, which loads as `on_host` everywhere but in `load`.

    `kind` is that of a `DeviceValue`, or for an array, its library.
    """
    return operator.getitem, ((on_host, _REMEMBERED, kind, device), 0)


def is_remembered(fields: Any) -> bool:
    return (
        type(fields) is tuple
        and len(fields) == 4
        and type(fields[1]) is str
        and fields[1] == _REMEMBERED
    )
