"""Find the objects that make up a model."""

import contextlib
import functools
import gc
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

_ATOMS = {type(None), bool, int, float, str, bytes}
_HOLDERS = (dict, list, tuple, set, deque, SimpleNamespace, Namespace)
_CALLERS = (functools.partial, MethodType, CellType)
# What else these hold, such as a logger or a compiled graph, belongs to the process.
_RUNTIMES = {*sys.stdlib_module_names, "tensorflow", "jax", "jaxlib"}


def reachable(root: Any) -> list[Any]:
    """`root`, what it holds, and the dicts of their attributes."""
    seen = {id(root): root}
    for obj in (pending := [root]):  # which grows
        for part in _parts(obj):
            if type(part) not in _ATOMS and id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)
    return pending


def _parts(obj: Any) -> Iterable[Any]:
    cls = type(obj)
    if cls is FunctionType:
        return obj.__closure__ or ()
    if issubclass(cls, type | ModuleType):
        return ()
    if str(cls.__module__).partition(".")[0] in _RUNTIMES and not issubclass(
        cls, _HOLDERS + _CALLERS
    ):
        return ()
    parts = gc.get_referents(obj)
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())) and obj.dtype == object:
        parts += obj.flat  # which NumPy does not show to the collector
    with contextlib.suppress(AttributeError):
        parts.append(object.__getattribute__(obj, "__dict__"))
    return parts
