"""Walk an object graph as a pickler would, without recursion, and say where things are."""

import contextlib
import itertools
import reprlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pickle import PickleBuffer
from types import FunctionType, ModuleType
from typing import Any

from gpupickle.arrays.record import Record
from gpupickle.imports import imported
from gpupickle.objects.annotations import annotations_of
from gpupickle.objects.attributes import ATOMS, split_slots
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name

# Attributes that hold what a torch module's users know as attributes of the module itself.
_TRANSPARENT = ("_modules", "_parameters", "_buffers")
# Sets, since looking in a tuple would call a metaclass's `__eq__`.
_COLLECTIONS = {list, tuple, set, frozenset}
_LEAVES = {Record, Name, DeviceText, PickleBuffer}
_LONGEST_PATH = 16
_MAX_VISITS = 2_000_000  # a reducer may invent new objects without end

Parts = Iterator[tuple[str, Any]]


def parts(obj: Any, reduce: Callable[[Any], Any]) -> Parts:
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


def _items(items: Any) -> Parts:
    return ((f"[{i}]", item) for i, item in enumerate(items) if type(item) not in ATOMS)


def _entries(entries: Any) -> Parts:
    for key, value in entries:
        if type(key) not in ATOMS:
            yield ".keys()", key
        if type(value) not in ATOMS:
            yield f"[{reprlib.repr(key) if type(key) in ATOMS else '...'}]", value


def _captured(function: FunctionType) -> Parts:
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


def _parts_of_code(obj: Any) -> Parts:
    """What else is stored with a class, a function or a module that is stored by value."""
    if isinstance(obj, ModuleType):
        if sys.modules.get(obj.__name__) is not obj:
            yield from attributes(vars(obj))
    elif isinstance(obj, type | FunctionType) and not _is_importable(obj):
        yield from attributes(dict(vars(obj)))
        for name in "__bases__", "__defaults__", "__kwdefaults__":
            yield f".{name}", getattr(obj, name, None)
        yield ".__annotations__", annotations_of(obj)


def _reduced(reduced: Any) -> Parts:
    if type(reduced) is not tuple:
        yield "", None if reduced is NotImplemented else reduced
        return
    padded: tuple[Any, ...] = (*reduced, None, None, None)
    function, args, state, items, entries = padded[:5]
    yield from (("", part) for part in (function, *args))
    for part in split_slots(state):
        yield from attributes(part) if type(part) is dict else [("", part)]
    yield from _items(items or ())
    yield from _entries(entries or ())


def attributes(state: dict[Any, Any]) -> Parts:
    for name, value in state.items():
        if name in _TRANSPARENT and isinstance(value, dict):
            for key, child in value.items():
                yield f"[{key}]" if str(key).isdigit() else f".{key}", child
        yield f".{name}", value


class Walk:
    """Every object under `root`, by id, and what holds each.

    `parts_of` gives tuples whose second item is a part. `is_sought` is also told the depth, as
    a pickler would find it. An object whose parts cannot be had counts as sought.
    """

    def __init__(
        self,
        root: Any,
        parts_of: Callable[[Any], Iterable[tuple[Any, ...]]],
        is_sought: Callable[[Any, int], bool],
    ) -> None:
        self.seen = seen = {id(root): root}
        self.sought = [id(root)] if is_sought(root, 0) else []
        self.held_by: dict[int, list[int]] = defaultdict(list)
        trail = [(id(root), iter(parts_of(root)))]
        while trail:
            holder, rest = trail[-1]
            try:
                part = next(rest)[1]
            except Exception as error:
                trail.pop()
                if not isinstance(error, StopIteration):
                    self.sought.append(holder)
                continue
            if type(part) in ATOMS:
                continue
            self.held_by[id(part)].append(holder)
            if id(part) not in seen and len(trail) < _MAX_VISITS:
                seen[id(part)] = part
                if is_sought(part, len(trail)):
                    self.sought.append(id(part))
                trail.append((id(part), iter(parts_of(part))))

    def holding(
        self, keys: Iterable[int], through: Callable[[Any], bool] = lambda _: True
    ) -> dict[int, Any]:
        """The objects of these ids, and all that hold them by way of what `through` accepts."""
        found = {key: self.seen[key] for key in keys if key in self.seen}
        pending = list(found)
        while pending:
            for key in self.held_by[pending.pop()]:
                if key not in found:
                    found[key] = self.seen[key]
                    if through(found[key]):
                        pending.append(key)
        return found


def holders(
    root: Any,
    parts_of: Callable[[Any], Iterable[tuple[Any, ...]]],
    is_sought: Callable[[Any, int], bool],
) -> tuple[dict[int, Any], dict[int, Any]]:
    """Find every object under `root`, and those that are or hold a sought one. Both are by id."""
    walk = Walk(root, parts_of, is_sought)
    return walk.seen, walk.holding(walk.sought)


def path_to(root: Any, target: Any, reduce: Callable[[Any], Any]) -> str:
    """The shortest path from `root`, which is called `obj`, to `target`."""
    seen: dict[int, tuple[Any, int | None, str]] = {id(root): (root, None, "obj")}
    queue = deque([root])
    while queue and id(target) not in seen and len(seen) < _MAX_VISITS:
        obj = queue.popleft()
        with contextlib.suppress(Exception):  # another part that cannot be pickled
            for step, child in itertools.chain(parts(obj, reduce), _parts_of_code(obj)):
                if type(child) not in ATOMS and id(child) not in seen:
                    seen[id(child)] = child, id(obj), step
                    queue.append(child)
    steps = []
    parent: int | None = id(target) if id(target) in seen else id(root)
    while parent is not None:
        _, parent, step = seen[parent]
        if step:
            steps.append(step)
    steps.reverse()
    if len(steps) > _LONGEST_PATH:
        steps[_LONGEST_PATH // 2 : -_LONGEST_PATH // 2] = [" ... "]
    return "".join(steps)
