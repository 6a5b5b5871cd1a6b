"""Walk an object graph without recursion, and replace parts of a live one.

The caller says what an object's parts are: `parts_of` gives those of a live object, and
`pickled.pickled_parts` those that a pickler would meet.
"""

import functools
from collections import defaultdict, deque
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
)
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpupickle.objects.attributes import ATOMS, OPAQUE, attributes_of
from gpupickle.objects.stubs import ARGS, EFFECTS, PARTS, STATE, Missing
from gpupickle.registry import Part

T = TypeVar("T")

MOST_VISITS = 2_000_000  # a reducer may invent new objects without end


class Step(NamedTuple):
    """A value in an object, and the way to it."""

    value: Any
    part: Any  # the tuple in which `children` gave it: its key, the value, and whatever else
    holder: "Step | None"
    depth: int

    @property
    def key(self) -> Any:
        return self.part[0]

    def trail(self) -> list["Step"]:
        """The steps that lead from the root to here, this one last."""
        steps, step = [], self
        while step.holder:
            steps.append(step)
            step = step.holder
        return steps[::-1]


Children = Callable[[Step], Iterable[tuple[Any, ...]]]


def walk(
    root: Any,
    children: Children,
    *,
    seen: dict[int, Any] | None = None,
    again: Callable[[Any], object] | None = None,
    depth_first: bool = False,
) -> Iterator[Step]:
    """Visit `root` and all that it holds, the nearest first, or else in a pickler's order.

    Each object is visited once, and added by its id to `seen`, unless `again` accepts it. A plain
    value, such as a string, is visited wherever `children` gives it.
    """
    return walk_from([("", root)], children, seen=seen, again=again, depth_first=depth_first)


def walk_from(
    starts: Iterable[tuple[Any, ...]],
    children: Children,
    *,
    seen: dict[Any, Any] | None = None,
    again: Callable[[Any], object] | None = None,
    depth_first: bool = False,
    key: Callable[[Any], Hashable] = id,
) -> Iterator[Step]:
    """The same from several parts. `key` says which values count as one, be they plain or not."""
    seen, plain = {} if seen is None else seen, ATOMS if key is id else ()
    pending: deque[tuple[Step | None, Iterator[Any]]] = deque([(None, iter(starts))])
    while pending:
        holder, rest = pending[-depth_first]
        depth = holder.depth + 1 if holder else 0
        for part in rest:
            value = part[1]
            if type(value) in plain:
                yield Step(value, part, holder, depth)
            elif (identity := key(value)) not in seen or (again and again(value)):
                seen[identity] = value
                yield (step := Step(value, part, holder, depth))
                if parts := children(step):
                    pending.append((step, iter(parts)))
                    if depth_first:
                        break
        else:
            del pending[-depth_first]


def reach(
    roots: Iterable[T], parts: Callable[[T], Iterable[T]], key: Callable[[T], Hashable] = id
) -> list[T]:
    """Some values and all that they lead to, the nearest first, without the ways to them."""
    steps = walk_from(enumerate(roots), lambda step: enumerate(parts(step.value)), key=key)
    return [step.value for step in steps]


def met_and_finished(
    roots: Iterable[T], parts: Callable[[T], Iterable[T]]
) -> tuple[list[T], list[T]]:
    """The same depth first, in two orders: each value before its parts, and each after them."""
    met: list[T] = []
    finished: list[T] = []
    begun: list[T] = []
    for step in walk_from(enumerate(roots), lambda x: enumerate(parts(x.value)), depth_first=True):
        finished += reversed(begun[step.depth :])
        begun[step.depth :] = [step.value]
        met.append(step.value)
    return met, finished + begun[::-1]


class Holders:
    """Every object under `root`, by id, and what holds each.

    `is_sought` is also told the depth, as a pickler would find it. An object whose parts cannot be
    had counts as sought.
    """

    def __init__(
        self,
        root: Any,
        parts: Callable[[Any], Iterable[tuple[Any, ...]]],
        is_sought: Callable[[Any, int], bool] = lambda obj, depth: False,
    ) -> None:
        held_by: dict[int, list[int]] = defaultdict(list)
        sought: list[int] = []

        def children(step: Step) -> Iterator[tuple[Any, ...]]:
            try:
                for part in parts(step.value) if step.depth < MOST_VISITS else ():
                    if type(part[1]) not in ATOMS:
                        held_by[id(part[1])].append(id(step.value))
                        yield part
            except Exception:
                sought.append(id(step.value))

        self.seen: dict[int, Any] = {id(root): root} if type(root) in ATOMS else {}
        for step in walk(root, children, seen=self.seen, depth_first=True):
            if is_sought(step.value, step.depth):
                sought.append(id(step.value))
        self._held_by, self._sought = held_by, sought

    def holding(self, keys: Iterable[int] | None = None) -> dict[int, Any]:
        """The objects of these ids, or else the sought ones, and all that hold them."""
        starts = filter(self.seen.__contains__, self._sought if keys is None else keys)
        return {key: self.seen[key] for key in reach(starts, self._held_by.__getitem__, key=int)}


def replace_within(
    root: Any,
    holding: Container[int],
    substitute: Callable[[Any], Any],
    prepare: Callable[[Any], Any] = lambda holder: holder,
) -> Any:
    """Return `root` with `substitute(value)` in place of each value whose id is in `holding`.

    `holding` also has the ids of whatever holds those, as `Holders` finds them. A tuple is made
    anew. Any other holder is changed, after it has been passed through `prepare`.
    """
    done: dict[int, Any] = {}
    unfilled: list[Any] = []

    def replaced(value: Any) -> Any:
        value = substitute(value)
        if id(value) in holding and id(value) not in done:
            if isinstance(value, tuple):
                done[id(value)] = tuple.__new__(type(value), map(replaced, value))
            else:
                done[id(value)] = prepare(value)
                unfilled.append(done[id(value)])
        return done.get(id(value), value)

    try:
        result = replaced(root)
        while unfilled:
            for part in list(parts_of(holder := unfilled.pop())):
                if id(part.value) in holding and part.replace:
                    part.replace(replaced(part.value))
            if isinstance(holder, dict) and any(id(key) in holding for key in holder):
                entries = {replaced(key): value for key, value in holder.items()}
                holder.clear()  # an optimizer's state has its parameters as keys
                holder.update(entries)
        return result
    finally:
        replaced = id  # type: ignore[assignment]  # or its cycle would keep the objects alive


def live_parts(obj: Any) -> Iterable[Part]:
    """The parts of a live object, and none of code or of a dtype."""
    return () if isinstance(obj, OPAQUE) else parts_of(obj)


def parts_of(obj: Any, replace: Callable[[Any], None] | None = None) -> Iterator[Part]:
    """The items and attributes of any object. `replace` puts another in the object's place."""
    if holds_objects(obj):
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


def holds_objects(obj: Any) -> bool:
    return issubclass(type(obj), np.ndarray) and obj.dtype == object


def _is_tuple(stub: Missing) -> bool:
    """Whether a stub was made as a named tuple is: by `__new__`, from its items alone."""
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
    """The arguments or state of a stub. If only one may hold arrays, it adds no name."""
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
