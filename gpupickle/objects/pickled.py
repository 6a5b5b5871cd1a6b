"""An object's parts as a pickler meets them, and the path to one of those for an error."""

import contextlib
import itertools
import reprlib
import sys
from collections.abc import Callable, Iterator
from pickle import PickleBuffer
from types import FunctionType, ModuleType
from typing import Any

from gpupickle.arrays.record import Record
from gpupickle.imports import imported
from gpupickle.objects.attributes import ATOMS, split_slots
from gpupickle.objects.code import annotations_of
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.walk import MOST_VISITS, Step, walk

# Attributes that hold what a torch module's users know as attributes of the module itself.
_TRANSPARENT = ("_modules", "_parameters", "_buffers")
# Sets, since looking in a tuple would call a metaclass's `__eq__`.
_COLLECTIONS = {list, tuple, set, frozenset}
CONTAINERS = {dict, list, tuple}
_LEAVES = {Record, Name, DeviceText, PickleBuffer}
_LONGEST_PATH = 16

_Parts = Iterator[tuple[str, Any]]


def pickled_parts(obj: Any, reduce: Callable[[Any], Any]) -> _Parts:
    """What pickling `obj` would go on to pickle, each with the step that leads to it."""
    cls = type(obj)
    if cls is dict:
        yield from _entries(obj.items())
    elif cls in _COLLECTIONS:
        yield from _items(obj)
    elif cls is FunctionType:
        yield from _captured(obj)
    elif cls is DeviceValue:
        yield "", obj.on_host
    elif cls is Call:
        yield "", obj.reduced[1]
    elif cls not in _LEAVES and not issubclass(cls, type | ModuleType):
        yield from _reduced(reduce(obj))


def container_parts(obj: Any) -> _Parts:
    """The same for a plain dict, list or tuple, and nothing for any other object."""
    return pickled_parts(obj, id) if type(obj) in CONTAINERS else iter(())


def _items(items: Any) -> _Parts:
    return ((f"[{i}]", item) for i, item in enumerate(items) if type(item) not in ATOMS)


def _entries(entries: Any) -> _Parts:
    for key, value in entries:
        if type(key) not in ATOMS:
            yield ".keys()", key
        if type(value) not in ATOMS:
            yield f"[{reprlib.repr(key) if type(key) in ATOMS else '...'}]", value


def _captured(function: FunctionType) -> _Parts:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield f".<closure {name}>", cell.cell_contents
    if not _is_importable(function):
        for name in code.co_names:
            yield f".<global {name}>", function.__globals__.get(name)


def _is_importable(code: Any) -> bool:
    module = str(code.__module__)
    return module != "__main__" and imported(module, code.__qualname__) is code


def _parts_of_code(obj: Any) -> _Parts:
    """What else is stored with a class, a function or a module that is stored by value."""
    if isinstance(obj, ModuleType):
        if sys.modules.get(obj.__name__) is not obj:
            yield from _attributes(vars(obj))
    elif isinstance(obj, type | FunctionType) and not _is_importable(obj):
        yield from _attributes(dict(vars(obj)))
        for name in "__bases__", "__defaults__", "__kwdefaults__":
            yield f".{name}", getattr(obj, name, None)
        yield ".__annotations__", annotations_of(obj)


def _reduced(reduced: Any) -> _Parts:
    if type(reduced) is not tuple:
        yield "", None if reduced is NotImplemented else reduced
        return
    padded: tuple[Any, ...] = (*reduced, None, None, None)
    function, args, state, items, entries = padded[:5]
    yield from (("", part) for part in (function, *args))
    for part in split_slots(state):
        yield from _attributes(part) if type(part) is dict else [("", part)]
    yield from _items(items or ())
    yield from _entries(entries or ())


def _attributes(state: dict[Any, Any]) -> _Parts:
    for name, value in state.items():
        if name in _TRANSPARENT and isinstance(value, dict):
            for key, child in value.items():
                yield f"[{key}]" if str(key).isdigit() else f".{key}", child
        yield f".{name}", value


def path_to(root: Any, target: Any, reduce: Callable[[Any], Any]) -> str:
    """The shortest path from `root`, which is called `obj`, to `target`."""

    def children(step: Step) -> _Parts:
        with contextlib.suppress(Exception):  # another part that cannot be pickled
            yield from pickled_parts(step.value, reduce)
            yield from _parts_of_code(step.value)

    steps = itertools.islice(walk(root, children), MOST_VISITS)
    found = next((step for step in steps if step.value is target), None)
    names = [step.key for step in found.trail() if step.key] if found else []
    if len(names) >= _LONGEST_PATH:
        names[_LONGEST_PATH // 2 - 1 : -_LONGEST_PATH // 2] = [" ... "]
    return "obj" + "".join(names)
