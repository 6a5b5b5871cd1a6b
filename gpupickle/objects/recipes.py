"""Recipes: what a reducer may return in place of a value, to say how it is made on loading."""

from typing import Any, NamedTuple


class Bound(NamedTuple):
    """A value that depends on where arrays are placed.

    A plain unpickler gets `on_host`. Ours passes the other three fields to the function that
    is registered in `BINDINGS` under `kind`. They must be plain data, and `kind` must begin
    with the name of its library, as "torch.device" does.
    """

    on_host: Any
    kind: str
    device: str
    extra: Any = None

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)


def pick() -> None:
    """Holds the memo slot of the function with which a reader picks the value of a `Bound`."""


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


class DeviceText:
    """A string in a device attribute. It follows the arrays if its kind of device held one."""

    def __init__(self, text: str) -> None:
        self.text = text
