"""Save nets through another pickler, so that what they share comes back shared.

A net cannot see the pickler that is saving it, but it can hand over objects whose `__reduce__`
the pickler calls in turn. That tells which nets belong to one save, and when each is finished.
"""

import bisect
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gpupickle import stored
from gpupickle.arrays.payloads import overlapping
from gpupickle.arrays.record import Record
from gpupickle.errors import warn
from gpupickle.mixin.division import RECIPES, Division
from gpupickle.mixin.state import KEY, SHARING_VERSION, pack_graph
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.recipes import GETITEM
from gpupickle.saving.reducer import Reducer, edited, with_contents

Reduced = tuple[Any, ...]

_USE_DUMP = "gpupickle.dump has no such limit"


class _Later:
    """Is pickled as what `reduce` returns, when the pickler comes to it."""

    def __init__(self, reduce: Callable[[], Reduced]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> Reduced:
        return self._reduce()


def _after(first: Any, reduce: Callable[[], Reduced]) -> Reduced:
    """A reduction that has `first` pickled before `reduce` is called."""
    return operator.getitem, ((first, _Later(reduce)), 1)


class _Save:
    """What the nets have given to one pickler, whose memo alone keeps this alive.

    It loads as a list, in which each graph puts its objects for the later ones.
    """

    def __init__(self) -> None:
        self.times_pickled = 0
        self.left: dict[int, Any] = {}  # by id: the objects that the pickler saves itself
        self.made: dict[int, tuple[int, Any]] = {}  # by id: those in finished graphs, numbered
        self._count = 0
        self._records: list[Record] = []  # kept, so that no address is used again
        self._spans: dict[Any, list[tuple[int, int]]] = defaultdict(list)
        self._places: dict[tuple[str, str], None] = {}

    def __reduce__(self) -> Reduced:
        self.times_pickled += 1
        return list, ()

    def pack(self, net: Any, root: Any, value: Any) -> Reduced:
        """Reduce `value`, which is made of the parts of `root`, to its packed form."""
        if net is not None:
            self.left[id(net)] = net
        division = Division(net, root, self.left, self.made, stops_at_nets=True)
        if name := division.copied_owner():
            warn(
                f"{type(net).__name__}.{name} holds the net and depends on a device too, so it is "
                "saved inside the net: if it is also pickled around the net, it comes back as two. "
                f"Make it a PortableNet too, or list it in portable_exclude; {_USE_DUMP}"
            )
        if not division.unopened:
            return self._pack(net, value, division)
        # The owners go first, so that the graphs of their other nets are finished before this one.
        owners = division.owners()
        self.left.update((id(owner), owner) for owner in owners)
        return _after(
            owners, lambda: self._pack(net, value, Division(net, root, self.left, self.made))
        )

    def _pack(self, net: Any, value: Any, division: Division) -> Reduced:
        exports: list[Any] = []  # filled while the value is pickled, and pickled after it
        exported: set[int] = set()

        def number_of(obj: Any) -> int | None:
            if id(obj) in self.made:
                return self.made[id(obj)][0]
            if id(obj) in division.ours and id(obj) not in exported and type(obj) not in RECIPES:
                exported.add(id(obj))
                exports.append(obj)
            return None

        packed, records = pack_graph(net, (value, exports), division, number_of)
        self._note(net, records)
        self.left.update(
            (key, obj) for key, obj in division.seen.items() if division.is_outside(obj)
        )
        packed["version"] = SHARING_VERSION
        packed[KEY] |= {"made": self, "places": list(self._places)}

        def finish() -> Reduced:
            self.made.update((id(obj), (n, obj)) for n, obj in enumerate(exports, self._count))
            self._count += len(exports)
            return tuple, ()

        return operator.getitem, ((packed, _Later(finish)), 0)

    def _note(self, net: Any, records: list[Record]) -> None:
        """Note where a graph's arrays are, and warn if an earlier graph has the same memory."""
        self._records += records
        is_untied = False
        for members, low, high in overlapping(records):
            record = records[members[0]]
            self._places[record.library, record.device] = None
            if low < high and record.library != "numpy":
                spans = self._spans[record.library, record.device, record.memory]
                at = bisect.bisect(spans, (low, high))
                is_untied |= any(a < high and low < b for a, b in spans[max(at - 1, 0) : at + 1])
                spans.insert(at, (low, high))
        if is_untied:
            warn(
                f"a {type(net).__name__} has a view of another net's array, and the two come back "
                f"untied. Keep both nets in one PortableNet; {_USE_DUMP}"
            )


class _Saves(threading.local):
    """The saves that a thread has begun. Several live at once if a pickler is kept, or nested."""

    def __init__(self) -> None:
        self._begun: list[weakref.ref[_Save]] = []

    def latest(self) -> _Save | None:
        while self._begun and self._begun[-1]() is None:
            self._begun.pop()
        return self._begun[-1]() if self._begun else None

    def within(self, reduce: Callable[[_Save], Reduced]) -> Reduced:
        """Reduce with the running pickler's save. It is the latest, if that is in its memo."""
        latest = self.latest() or _Save()
        times = latest.times_pickled

        def go_on() -> Reduced:
            if latest.times_pickled == times:
                return reduce(latest)
            self._begun.append(weakref.ref(save := _Save()))
            return _after(save, lambda: reduce(save))

        return _after(latest, go_on)


_SAVES = _Saves()


def reduce_net(net: Any, reduce_as_it_is: Callable[[], Any]) -> Any:
    """Return a reduction of `net` that is safe to hand to any pickler."""
    if (latest := _SAVES.latest()) and id(net) in latest.made:
        return _SAVES.within(lambda save: _refer(save, net))
    reduced = reduce_as_it_is()
    if type(reduced) is not tuple:
        return reduced
    reduced = edited(net, with_contents(list, reduced), Reducer().rule(type(net)))
    padded: Reduced = (*reduced, None, None, None, None)
    function, args, state, items, entries, setter = padded[:6]
    root = state, items, entries, setter
    value: tuple[Any, Any] = (None if setter else state), None
    if items or entries or setter:
        filling = GETITEM, ((net,), 0), state if setter else None, items, entries, setter
        value = value[0], _Later(lambda: with_contents(iter, filling))
    return function, _portable_args(args), _packed(net, root, value), None, None, stored.restore_net


def _packed(net: Any, root: Any, value: Any) -> _Later:
    return _Later(lambda: _SAVES.within(lambda save: save.pack(net, root, value)))


def _refer(save: _Save, net: Any) -> Reduced:
    """Reduce a net that is inside another's graph, unless that graph was another pickler's."""
    if id(net) in save.made:
        return operator.getitem, (save, save.made[id(net)][0])
    return operator.getitem, ((net,), 0)


def _portable_args(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pack the arguments with which a net is made, apart from its class."""
    if all(type(arg) in ATOMS or isinstance(arg, type) for arg in args):
        return args
    values = _Later(lambda: (stored.unpack_values, (_packed(None, args, args),)))

    def item(index: int) -> _Later:
        return _Later(lambda: (operator.getitem, (values, index)))

    return tuple(arg if isinstance(arg, type) else item(n) for n, arg in enumerate(args))
