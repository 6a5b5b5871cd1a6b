"""Find the arrays in an object, live or made of stubs, and name them as users know them."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import OptionError, listing
from gpupickle.objects.attributes import ATOMS, OPAQUE, attributes_of, vars_of
from gpupickle.objects.stubs import ARGS, ENTRIES, Missing, RuleFinder
from gpupickle.objects.walk import Step, holds_objects, parts_of, walk_from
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


class _Named(NamedTuple):
    """A part under its full name, with its place in the order of the holders' own parts."""

    name: str
    value: Any
    order: tuple[int, ...]
    replace: Callable[[Any], None] | None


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
        self._postponed: list[_Named] = []
        weights = self._search([_Named("", root, (), None)], not_a_weight=False)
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

    def _search(self, starts: list[_Named], *, not_a_weight: bool) -> list[Found]:
        def children(step: Step) -> Iterable[_Named]:
            return self._children(step.part, not_a_weight)

        def is_listed_again(value: Any) -> bool:
            return not not_a_weight and bool(self._accessor(value) or _wraps_array(value))

        steps = walk_from(starts, children, seen=self._seen, again=is_listed_again)
        found = [(step.part, how) for step in steps if (how := self._accessor(step.value))]
        return [
            Found(part.name, part.value, how, not_a_weight, part.replace)
            for part, how in sorted(found, key=lambda pair: pair[0].order)
        ]

    def _accessor(self, value: Any) -> Accessor | None:
        return self._rule_of(value).accessor if _may_be_array(value) else None

    def _children(self, holder: _Named, not_a_weight: bool) -> Iterator[_Named]:
        name, value, order, _ = holder
        if self._accessor(value) and not self._rule_of(value).parts:  # as a masked array has
            return
        if holds_objects(value) and {type(item) for item in value.flat} == {str}:
            self.texts.append(name or BARE_ARRAY)
            return
        for number, part in enumerate(self._parts(holder)):
            if part.named:
                self._named.add(id(part.value))
            if type(part.value) not in ATOMS or part.not_a_weight:
                joined = ".".join(filter(None, (name[-_LONGEST_NAME:], part.name)))
                child = _Named(joined, part.value, (*order[:64], number), part.replace)
                if part.not_a_weight and not not_a_weight:
                    self.not_weights.add(joined)
                    self._postponed.append(child)
                else:
                    yield child

    def _parts(self, part: _Named) -> Iterable[Part]:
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


def _may_be_array(obj: Any) -> bool:
    return not (holds_objects(obj) or issubclass(type(obj), Missing))


def _wraps_array(obj: Any) -> bool:
    """Whether this is a stub such as ``Parameter(array)``, which is listed under every name."""
    args = vars_of(obj).get(ARGS) if issubclass(type(obj), Missing) else None
    return bool(args) and type(args) is tuple and isinstance(args[0], np.ndarray | LazyArray)


# `key=`: take one part out of a checkpoint, live or made of stubs.

_MOST_LISTED = 6


def part_at(root: Any, key: str) -> Any:
    """What a dotted path leads to. Where it ends in a prefix of names, a dict without that."""
    if not isinstance(key, str):
        raise OptionError(f"key must be a dotted path such as 'state_dict', not {key!r}")
    obj, rest = root, key.removesuffix(".")
    while rest:
        children = _children(obj)
        if found := under(children, rest):
            return found
        steps = [name for name in children if f"{rest}.".startswith(f"{name}.")]
        if not steps:
            break
        step = max(steps, key=len)
        obj, rest = children[step], rest[len(step) + 1 :]
    if not rest:
        return obj
    arrays = named_arrays(obj)  # a library may have names of its own for an object's parts
    if rest in arrays:
        return arrays[rest]
    if found := under(arrays, rest):
        return found
    reached = key.removesuffix(".").removesuffix(rest)
    parts = describe_parts(arrays, reached)
    raise OptionError(f"there is nothing at the key {key!r}; {reached[:-1] or 'it'} has {parts}")


def under(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose names go on from `prefix`, without it."""
    start = f"{prefix}." if prefix else ""
    return {name[len(start) :]: value for name, value in named.items() if name.startswith(start)}


def describe_parts(names: Iterable[str], start: str = "") -> str:
    """Say in one line which keys some arrays lie under. `start` goes before each."""
    counts = Counter(start + name.partition(".")[0] for name in names)
    parts = [f"{key!r:.60} ({n:,} array{'s' * (n > 1)})" for key, n in counts.most_common()]
    return listing(parts, _MOST_LISTED, str) if parts else "no arrays"


def _children(obj: Any) -> dict[str, Any]:
    """An object's items and attributes by name, with a torch module's submodules among them."""
    attributes = attributes_of(obj)
    tables = [
        attributes.get("_modules"),
        attributes.get(ENTRIES) if isinstance(obj, Missing) else None,
    ]
    holders = [obj, *(table for table in tables if isinstance(table, dict))]
    return {part.name: part.value for holder in holders for part in parts_of(holder) if part.name}
