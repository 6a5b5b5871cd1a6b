"""Read the attributes of an object, or of a pickled state, without running any of its code."""

import contextlib
import enum
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from gpupickle.objects.recipes import DeviceText

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# What is never looked into.
OPAQUE = (type, FunctionType, MethodType, ModuleType, enum.Enum, np.generic, np.dtype, DeviceText)
_OWN_SLOTS = ("__made__", "__slotted__")  # a stub's notes, which are no part of its object


def attributes_of(obj: Any) -> dict[str, Any]:
    """An object's `__dict__` and then its slots, in the order in which they were declared."""
    found = dict(vars_of(obj))
    for cls in reversed(type(obj).__mro__):
        if "__slots__" in vars(cls):
            for name, slot in _slots(cls):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(obj)
    return found


def named_values(obj: Any) -> dict[str, Any]:
    """An object's attributes in their declared order, with the fields of a named tuple."""
    names = getattr(type(obj), "_fields", ()) if isinstance(obj, tuple) else ()
    return dict(zip(names, obj, strict=False)) if names else attributes_of(obj)


def _slots(cls: Any) -> list[tuple[str, Any]]:
    order = {name: number for number, name in enumerate(cls.__slots__)}
    slots = [item for item in vars(cls).items() if type(item[1]) is MemberDescriptorType]
    return sorted((s for s in slots if s[0] not in _OWN_SLOTS), key=lambda s: order.get(s[0], 0))


def vars_of(obj: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


def has_slots(state: Any) -> bool:
    """Whether a state is pickle's pair of a `__dict__`, or None, and a dict of slots."""
    return type(state) is tuple and len(state) == 2 and type(state[1]) is dict


def split_slots(state: Any) -> tuple[Any, dict[str, Any]]:
    """A state without its slots, and those."""
    return ({} if state[0] is None else state[0], state[1]) if has_slots(state) else (state, {})
