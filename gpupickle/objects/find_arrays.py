"""Find the arrays in an object, live or made of stand-ins, and name them as users know them."""

import dataclasses
import functools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.objects.attributes import ATOMS, OPAQUE, attributes_of, vars_of
from gpupickle.objects.markers import RuleFinder
from gpupickle.objects.stand_ins import ARGS, EFFECTS, PARTS, STATE, Missing
from gpupickle.registry import Accessor, Part

BARE_ARRAY = "array"  # the name of an array that is the whole object
CONSTANTS = "CONSTANTS"  # the name under which the arrays in a stored program's code are listed
ANY_SHAPE = (-1,)  # the shape of a weight that has none until it is set

_LONGEST_NAME = 1000


class Found(NamedTuple):
    """An array, and where it is."""

    name: str
    array: Any
    accessor: Accessor
    not_a_weight: bool
    replace: Callable[[Any], None] | None


class _Place(NamedTuple):
    name: str
    order: tuple[int, ...]
    part: Part


class ArrayFinder:
    """The arrays in an object. Each container is named by the shortest way to it.

    A frozen dataclass with slots is pickled without the names of its fields. `as_stored` numbers
    those, as its file does.
    """

    def __init__(self, root: Any, *, as_stored: bool = False) -> None:
        self.is_stored_otherwise = False  # whether `as_stored` makes a difference
        self._as_stored = as_stored
        self.not_weights: set[str] = set()  # the names under which nothing is a weight
        self.texts: list[str] = []  # the names of object arrays that hold only strings
        self._rule_of = RuleFinder()
        self._seen: dict[int, Any] = {}
        self._named: set[int] = set()
        self._postponed: deque[_Place] = deque()
        weights = self._search(deque([_Place("", (), Part("", root))]), not_a_weight=False)
        self.arrays: dict[str, Found] = {}
        counts: Counter[str] = Counter()
        for found in weights + self._search(self._postponed, not_a_weight=True):
            name = base = found.name or BARE_ARRAY
            while name in self.arrays:  # as the keys 1 and "1" would have it
                counts[base] += 1
                name = f"{base}#{counts[base] + 1}"
            self.arrays[name] = found

    @property
    def weights(self) -> dict[str, Found]:
        """The arrays that are weights, or all of them if none is."""
        return {name: f for name, f in self.arrays.items() if not f.not_a_weight} or self.arrays

    def _search(self, queue: deque[_Place], *, not_a_weight: bool) -> list[Found]:
        found = []
        while queue:
            name, order, part = queue.popleft()
            value = part.value
            accessor = self._rule_of(value).accessor if _may_be_array(value) else None
            if id(value) in self._seen and (not_a_weight or not (accessor or _wraps_array(value))):
                continue
            self._seen[id(value)] = value
            if accessor is not None:
                found.append((order, Found(name, value, accessor, not_a_weight, part.replace)))
                if not self._rule_of(value).parts:  # as a masked array has
                    continue
            elif _holds_objects(value) and {type(item) for item in value.flat} == {str}:
                self.texts.append(name or BARE_ARRAY)
                continue
            for number, child in enumerate(self._parts(part)):
                if child.named:
                    self._named.add(id(child.value))
                if type(child.value) not in ATOMS or child.not_a_weight:
                    joined = ".".join(filter(None, (name[-_LONGEST_NAME:], child.name)))
                    postpone = child.not_a_weight and not not_a_weight
                    if postpone:
                        self.not_weights.add(joined)
                    place = _Place(joined, (*order[:64], number), child)
                    (self._postponed if postpone else queue).append(place)
        return [item for _, item in sorted(found, key=lambda pair: pair[0])]

    def _parts(self, part: Part) -> Iterable[Part]:
        obj, cls = part.value, type(part.value)
        if cls in ATOMS or issubclass(cls, OPAQUE):
            return ()
        parts = self._rule_of(obj).parts
        if parts and id(obj) not in self._named:
            return parts(obj)
        if getattr(getattr(cls, "__getstate__", None), "__name__", "") == "_dataclass_getstate":
            self.is_stored_otherwise = True
            if self._as_stored:
                places = {field.name: str(n) for n, field in enumerate(dataclasses.fields(cls))}
                return (p._replace(name=places.get(p.name, p.name)) for p in parts_of(obj))
        return parts_of(obj, part.replace)


def named_arrays(obj: Any) -> dict[str, Any]:
    """Every array in `obj`, weights first."""
    return {name: found.array for name, found in ArrayFinder(obj).arrays.items()}


def parts_of(obj: Any, replace: Callable[[Any], None] | None = None) -> Iterator[Part]:
    """The items and attributes of any object. `replace` puts another in the object's place."""
    if _holds_objects(obj):
        for index in np.ndindex(obj.shape):
            yield _item(obj, index, obj[index], ".".join(map(str, index)))
    elif isinstance(obj, Mapping) and type(obj).__module__ not in ("os", "weakref"):
        for number, (key, value) in enumerate(list(obj.items())):
            yield _item(obj, key, value, str(key) if type(key) in ATOMS else str(number))
            if type(key) not in ATOMS:
                yield Part(f"keys.{number}", key, not_a_weight=True)
        if not isinstance(obj, dict):
            return
    elif isinstance(obj, list | deque):
        yield from (_item(obj, index, value, str(index)) for index, value in enumerate(obj))
    elif isinstance(obj, tuple):
        yield from _tuple_items(obj, replace)
    elif isinstance(obj, set | frozenset):
        yield from (Part(str(index), value, True) for index, value in enumerate(obj))
    for name, value in attributes_of(obj).items():
        if isinstance(obj, Missing) and _is_tuple(obj):
            yield from _tuple_items(value, None)
        elif isinstance(obj, Missing) and name in PARTS:
            yield from _recipe(name, value)
        else:
            yield Part(str(name), value, False, functools.partial(object.__setattr__, obj, name))


def _holds_objects(obj: Any) -> bool:
    return issubclass(type(obj), np.ndarray) and obj.dtype == object


def _may_be_array(obj: Any) -> bool:
    return not (_holds_objects(obj) or issubclass(type(obj), Missing))


def _wraps_array(obj: Any) -> bool:
    """Whether this is a stand-in such as ``Parameter(array)``, which is listed under every name."""
    args = vars_of(obj).get(ARGS) if issubclass(type(obj), Missing) else None
    return bool(args) and type(args) is tuple and isinstance(args[0], np.ndarray | LazyArray)


def _is_tuple(stub: Missing) -> bool:
    """Whether a stand-in was made as a named tuple is: by `__new__`, from its items alone."""
    return stub.__made__[0] == "new" and vars(stub).keys() == {ARGS}


def _item(container: Any, key: Any, value: Any, name: str) -> Part:
    mutable = isinstance(container, MutableMapping) or not isinstance(container, Mapping)
    return Part(
        name, value, False, functools.partial(container.__setitem__, key) if mutable else None
    )


def _tuple_items(obj: Any, replace: Callable[[Any], None] | None) -> Iterator[Part]:
    """The items of a tuple. Replacing one of them replaces the whole tuple."""
    items = list(obj)

    def put(index: int, value: Any) -> None:
        assert replace is not None
        items[index] = value
        replace(tuple.__new__(type(obj), items))

    for index, value in enumerate(obj):
        yield Part(str(index), value, False, replace and functools.partial(put, index))


def _recipe(name: str, value: Any) -> Iterator[Part]:
    """The arguments or state of a stand-in. If only one may hold arrays, it adds no name."""
    if name not in (ARGS, STATE) or type(value) is not tuple:
        yield Part("", value, not_a_weight=name == EFFECTS)
        return
    holders = [item for item in value if _may_hold_arrays(item)]
    for index, item in enumerate(value):
        yield Part("" if len(holders) == 1 else str(index), item)


def _may_hold_arrays(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(type(item) not in ATOMS for item in items)
    return type(value) not in ATOMS and not isinstance(value, OPAQUE)
