"""Find the arrays in an object, live or made of stand-ins, and name them as users know them."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpupickle.objects.stand_ins import ARGS, EFFECTS, PARTS, STATE, Missing
from gpupickle.objects.walk import ATOMS
from gpupickle.registry import ACCESSORS, NAMERS, Accessor, Part

BARE_ARRAY = "array"  # the name of an array that is the whole object

OPAQUE = (type, FunctionType, MethodType, ModuleType, np.generic, np.dtype)
_LONGEST_NAME = 1000


class Found(NamedTuple):
    """An array, and where it is."""

    name: str
    array: Any
    accessor: Accessor
    aside: bool
    replace: Callable[[Any], None] | None


class _Place(NamedTuple):
    name: str
    order: tuple[int, ...]
    part: Part


class Survey:
    """The arrays in an object. Each container is named by the shortest way to it."""

    def __init__(self, root: Any) -> None:
        self.asides: set[str] = set()  # the names under which nothing is a weight
        self._accessor = ACCESSORS.lookup()
        self._namer = NAMERS.lookup()
        self._seen: dict[int, Any] = {}
        self._named: set[int] = set()
        self._postponed: deque[_Place] = deque()
        weights = self._search(deque([_Place("", (), Part("", root))]), aside=False)
        self.arrays: dict[str, Found] = {}
        for found in weights + self._search(self._postponed, aside=True):
            name = base = found.name or BARE_ARRAY
            count = 1
            while name in self.arrays:  # as the keys 1 and "1" would have it
                count += 1
                name = f"{base}#{count}"
            self.arrays[name] = found

    @property
    def weights(self) -> dict[str, Found]:
        """The arrays that are weights, or all of them if none is."""
        return {name: f for name, f in self.arrays.items() if not f.aside} or self.arrays

    def _search(self, queue: deque[_Place], *, aside: bool) -> list[Found]:
        found = []
        while queue:
            name, order, part = queue.popleft()
            value = part.value
            accessor = self._accessor(type(value)) if _may_be_array(value) else None
            if id(value) in self._seen and (aside or not (accessor or _wraps_array(value))):
                continue
            self._seen[id(value)] = value
            if accessor is not None:
                found.append((order, Found(name, value, accessor, aside, part.replace)))
                continue
            for number, child in enumerate(self._parts(part)):
                self._named.update([id(child.value)] if child.named else [])
                if type(child.value) not in ATOMS or child.aside:
                    joined = ".".join(filter(None, (name[-_LONGEST_NAME:], child.name)))
                    postpone = child.aside and not aside
                    self.asides.update([joined] if postpone else [])
                    place = _Place(joined, (*order[:64], number), child)
                    (self._postponed if postpone else queue).append(place)
        return [item for _, item in sorted(found, key=lambda pair: pair[0])]

    def _parts(self, part: Part) -> Iterable[Part]:
        obj, cls = part.value, type(part.value)
        if cls in ATOMS or issubclass(cls, OPAQUE):
            return ()
        namers = self._namer(cls), *NAMERS.marked(_vars(obj))
        namer = next(filter(None, namers), None)
        return namer(obj) if namer and id(obj) not in self._named else parts_of(obj, part.replace)


def named_arrays(obj: Any) -> dict[str, Any]:
    """Every array in `obj`, weights first."""
    return {name: found.array for name, found in Survey(obj).arrays.items()}


def parts_of(obj: Any, replace: Callable[[Any], None] | None = None) -> Iterator[Part]:
    """The items and attributes of any object. `replace` puts another in the object's place."""
    if _holds_objects(obj):
        for index in np.ndindex(obj.shape):
            yield _item(obj, index, obj[index], ".".join(map(str, index)))
    elif isinstance(obj, Mapping) and type(obj).__module__ not in ("os", "weakref"):
        for number, (key, value) in enumerate(list(obj.items())):
            yield _item(obj, key, value, str(key) if type(key) in ATOMS else str(number))
            yield from [Part(f"keys.{number}", key, True)] if type(key) not in ATOMS else []
        if not isinstance(obj, dict):
            return
    elif isinstance(obj, list | deque):
        yield from (_item(obj, index, value, str(index)) for index, value in enumerate(obj))
    elif isinstance(obj, tuple):
        yield from _tuple_items(obj, replace)
    elif isinstance(obj, set | frozenset):
        yield from (Part(str(index), value, True) for index, value in enumerate(obj))
    for name, value in attributes_of(obj).items():
        if isinstance(obj, Missing) and name in PARTS:
            yield from _recipe(name, value)
        else:
            yield Part(str(name), value, False, functools.partial(object.__setattr__, obj, name))


def attributes_of(obj: Any) -> dict[str, Any]:
    """An object's `__dict__` and slots, read without running any of its code."""
    found = dict(_vars(obj))
    for cls in () if isinstance(obj, Missing) else type(obj).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is MemberDescriptorType:
                try:
                    found[name] = slot.__get__(obj)
                except AttributeError:
                    continue
    return found


def _vars(obj: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _holds_objects(obj: Any) -> bool:
    return issubclass(type(obj), np.ndarray) and obj.dtype == object


def _may_be_array(obj: Any) -> bool:
    return not (_holds_objects(obj) or issubclass(type(obj), Missing))


def _wraps_array(obj: Any) -> bool:
    """A stand-in such as that of ``Parameter(array)`` has, like an array, all of its names."""
    args = _vars(obj).get(ARGS) if issubclass(type(obj), Missing) else None
    return bool(args) and type(args) is tuple and isinstance(args[0], np.ndarray)


def _item(container: Any, key: Any, value: Any, name: str) -> Part:
    mutable = isinstance(container, MutableMapping) or not isinstance(container, Mapping)
    return Part(
        name, value, False, functools.partial(container.__setitem__, key) if mutable else None
    )


def _tuple_items(obj: Any, replace: Callable[[Any], None] | None) -> Iterator[Part]:
    """Replacing an item of a tuple means replacing the tuple."""
    items = list(obj)

    def put(index: int, value: Any) -> None:
        assert replace is not None
        items[index] = value
        replace(tuple.__new__(type(obj), items))

    for index, value in enumerate(obj):
        yield Part(str(index), value, False, replace and functools.partial(put, index))


def _recipe(name: str, value: Any) -> Iterator[Part]:
    """A stand-in such as that of ``Parameter(array, True)`` goes by the name of what it wraps."""
    if name not in (ARGS, STATE) or type(value) is not tuple:
        yield Part("", value, aside=name == EFFECTS)
        return
    holders = [item for item in value if _may_hold_arrays(item)]
    for index, item in enumerate(value):
        yield Part("" if len(holders) == 1 else str(index), item)


def _may_hold_arrays(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(type(item) not in ATOMS for item in items)
    return type(value) not in ATOMS and not isinstance(value, OPAQUE)
