"""Save nets through another pickler, so that what they share comes back shared.

A net cannot see the pickler that is saving it, but it can hand over objects whose `__reduce__`
the pickler calls in turn. That tells which nets belong to one save, and when each is finished.
"""

import copyreg
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from gpupickle.arrays.memory import HOST
from gpupickle.arrays.payloads import overlapping
from gpupickle.arrays.record import Record
from gpupickle.errors import SaveError, warn
from gpupickle.format.strides import Array
from gpupickle.imports import dotted_name, imported
from gpupickle.mixin.split import RECIPES, Split, is_net
from gpupickle.mixin.state import (
    JOINING_VERSION,
    KEY,
    SHARING_VERSION,
    pack_graph,
    pack_ties,
    unpack_values,
)
from gpupickle.objects.attributes import ATOMS, OPAQUE, attributes_of
from gpupickle.objects.pickled import CONTAINERS, container_parts, pickled_parts
from gpupickle.objects.recipes import GETITEM
from gpupickle.objects.walk import Holders
from gpupickle.patching import Patcher, callers, module_of
from gpupickle.saving.reducer import Reducer, edited, with_contents
from gpupickle.saving.sharing import writes_to
from gpupickle.stored_code.own import name_of, needs_storing, travels

Reduced = tuple[Any, ...]


class _Later:
    """Is pickled as what `reduce` returns, when the pickler comes to it."""

    def __init__(self, reduce: Callable[[], Reduced]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> Reduced:
        return self._reduce()


class _Maker(_Later):
    """The same, for the function of a reduction, which a pickler wants to be callable."""

    def __call__(self) -> None:
        raise NotImplementedError


def _after(first: Any, reduce: Callable[[], Reduced]) -> Reduced:
    """A reduction that has `first` pickled before `reduce` is called."""
    return operator.getitem, ((first, _Later(reduce)), 1)


class _Saved(NamedTuple):
    """A device array in a graph, and what it held then."""

    record: Record
    values: Array
    writes: int | None

    def is_unchanged(self) -> bool:
        is_same = self.record.to_numpy().tobytes() == self.values.tobytes()
        return is_same and writes_to(self.record.array) == self.writes


class _Save:
    """What the nets have given to one pickler, whose memo alone keeps this alive.

    It loads as a list, in which each graph puts its objects for the later ones.
    """

    def __init__(self) -> None:
        self.times_pickled = 0
        self.left: dict[int, Any] = {}  # by id: the objects that the pickler saves itself
        self.made: dict[int, tuple[int, Any]] = {}  # by id: those in finished graphs, numbered
        self._code: dict[int, _Later] = {}  # by id: the user's code so far, as it is pickled
        self._searched: dict[int, Any] = {}  # and the objects in which that was looked for
        self._count = 0
        self._arrays: dict[Any, list[_Saved]] = defaultdict(list)  # by their allocation
        self._places: dict[tuple[str, str], None] = {}

    def __reduce__(self) -> Reduced:
        self.times_pickled += 1
        return list, ()

    def pack(self, net: Any, root: Any, value: Any) -> Reduced:
        """Reduce `value`, which is made of the parts of `root`, to its packed form."""
        if net is not None:
            self.left[id(net)] = net
        split = Split(net, root, self.left, self.made, stops_at_nets=True)
        holding = split.holding_net()
        if not split.unopened:
            return self._pack(net, value, split, holding)
        # The owners go first, so that the graphs of their other nets are finished before this one.
        owners = split.owners()
        self.left.update((id(owner), owner) for owner in owners)
        return _after(
            owners,
            lambda: self._pack(net, value, Split(net, root, self.left, self.made), holding),
        )

    def carry_code(self, net: Any, parts: Any) -> Reduced:
        """Reduce a net's class, after a graph of its own with all of the user's code in the net.

        A script's code is then taken from that graph. A module's is named by the other pickler.
        """
        if id(net) not in self._searched or id(type(net)) not in self._code:
            peek = Reducer().peek
            found = Holders(
                (type(net), parts), lambda x: () if x is net else pickled_parts(x, peek)
            ).seen
            self._searched |= found
            nets = map(type, filter(is_net, found.values()))
            code = {id(x): x for x in (*found.values(), *nets) if travels(x) and _has_name(x)}
            new = [
                x for key, x in {id(type(net)): type(net), **code}.items() if key not in self._code
            ]
            # Nothing that this save holds may hold it, or it would outlive its pickler.
            packed = _Later(lambda: _SAVES.within(lambda save: save.pack_code(new)))
            values = _Later(lambda: (unpack_values, (packed,)))
            for number, each in enumerate(new):
                self._code[id(each)] = _item(values, number)
            if new:
                return operator.getitem, ((values, self._code[id(type(net))]), 1)
        return operator.getitem, ((self._code[id(type(net))],), 0)

    def pack_code(self, code: list[Any]) -> Reduced:
        stored = [each for each in code if needs_storing(each)]
        split = Split(None, tuple(stored), self.left, self.made, code=set(map(id, stored)))
        try:
            return self._pack(None, code, split, (), is_code=True)
        except SaveError as error:
            warn(f"a net's code could not be stored, so the loading program must have it: {error}")
            return self._pack(None, code, Split(None, tuple(code), self.left, self.made), ())

    def _pack(
        self, net: Any, value: Any, split: Split, holding: Collection[int], *, is_code: bool = False
    ) -> Reduced:
        exports: list[Any] = []  # filled while the value is pickled, and pickled after it
        exported: set[int] = set()

        def number_of(obj: Any) -> int | None:
            if id(obj) in self.made:
                return self.made[id(obj)][0]
            if id(obj) in split.ours and id(obj) not in exported and type(obj) not in RECIPES:
                exported.add(id(obj))
                exports.append(obj)
            return None

        packed, arrays = pack_graph(net, (value, exports), split, number_of, is_lenient=is_code)
        self._places |= {(record.library, record.device): None for record, _ in arrays}
        self.left.update((key, obj) for key, obj in split.seen.items() if split.is_outside(obj))
        packed["version"] = SHARING_VERSION
        packed[KEY] |= {"made": self, "places": list(self._places)}

        def finish() -> Reduced:
            self.made.update((id(obj), (n, obj)) for n, obj in enumerate(exports, self._count))
            self._count += len(exports)
            return tuple, ()

        finished = operator.getitem, ((packed, _Later(finish)), 0)
        if not (shown := claimable(net, exports, split, holding)):
            return finished
        packed[KEY] |= {"net": net}
        claims = Claims(shown, lambda obj: _SAVES.within(lambda save: _refer(save, obj)))
        claimed = set(map(id, shown))
        ties = self._ties(net, [each for each in arrays if id(each[0].array) in claimed])
        joining = {
            "packed": packed,
            "value": _Later(lambda: (unpack_values, (_Later(lambda: finished),))),
            "count": len(exports),
            "shown": (_calling(claims.begin), shown),
            "theirs": _calling(lambda: [(self.made[id(obj)][0], obj) for obj in claims.end()]),
            "ties": [pack_ties(records) for records in ties],
        }
        return dict, ({"version": JOINING_VERSION, KEY: joining},)

    def _ties(self, net: Any, arrays: list[tuple[Record, Array]]) -> list[list[Record]]:
        """Note a graph's arrays, and group those that overlap an earlier graph's with them."""
        new = defaultdict(list)
        for record, values in arrays:
            if record.memory is not HOST and not record.memory.ordered:
                base = getattr(record.array, "base", None)  # CuPy's memory is a whole device
                owner = record.library == "cupy" and id(record.array if base is None else base)
                new[record.memory, owner].append(_Saved(record, values, writes_to(record.array)))
        ties = []
        for allocation, saved in new.items():
            earlier = [each for each in self._arrays[allocation] if each.is_unchanged()]
            both = self._arrays[allocation] = earlier + saved
            for members, _, _ in overlapping([each.record for each in both]) if earlier else ():
                if members[0] < len(earlier) <= members[-1]:
                    ties.append([both[number].record for number in members])
        if not all(_can_be_tied(record) for records in ties for record in records):
            raise SaveError(
                f"cannot save this {type(net).__name__}: it has a view of another net's array, and "
                "the two would load untied. Keep both in one PortableNet, or use gpupickle.dump"
            )
        return ties


def _can_be_tied(record: Record) -> bool:
    """Whether an array can be pointed at other memory once it has been loaded."""
    array = record.array
    return record.library == "torch" and not (
        array.is_conj() or array.is_neg() or array.is_quantized
    )


def _calling(function: Callable[[], Any]) -> _Later:
    """Is pickled as what a function returns, when the pickler comes to it."""
    return _Later(lambda: (operator.getitem, ((function(),), 0)))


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


def reduce_net(
    net: Any,
    reduce_as_it_is: Callable[[], Any],
    restore: Callable[..., None],
    *,
    carries_code: bool,
) -> Any:
    """Return a reduction of `net` that is safe to hand to any pickler. `restore` sets its state."""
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
    making = function, *_portable_args(args)
    if carries_code and travels(type(net)):
        cls = _Later(lambda: _SAVES.within(lambda save: save.carry_code(net, (args, root))))
        function, *rest = (cls if part is type(net) else part for part in making)
        # A pickler would write `__newobj__` as an opcode, which takes only the class itself.
        making = _Maker(lambda: (operator.getitem, ((cls, function), 1))), *rest
    return making[0], making[1:], _packed(net, root, value), None, None, restore


def _packed(net: Any, root: Any, value: Any) -> _Later:
    return _Later(lambda: _SAVES.within(lambda save: save.pack(net, root, value)))


def _refer(save: _Save, obj: Any) -> Reduced:
    """Reduce an object that is inside a net's graph, unless that graph was another pickler's."""
    if id(obj) in save.made:
        return operator.getitem, (save, save.made[id(obj)][0])
    return operator.getitem, ((obj,), 0)


def _portable_args(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pack the arguments with which a net is made, apart from its class."""
    if all(type(arg) in ATOMS or isinstance(arg, type) for arg in args):
        return args
    values = _Later(lambda: (unpack_values, (_packed(None, args, args),)))
    return tuple(arg if isinstance(arg, type) else _item(values, n) for n, arg in enumerate(args))


def _item(values: _Later, index: int) -> _Later:
    return _Later(lambda: (operator.getitem, (values, index)))


def _has_name(code: Any) -> bool:
    """Whether code is a class, or a function that the other pickler would only name."""
    return isinstance(code, type) or imported(*name_of(code)) is code


# Make what a net holds the same objects as those that are pickled beside it, as by an optimizer.
# The other pickler never sees the objects in a net's graph. So once the graph is written, it is
# shown each of them. If it has not met one, it asks for its reduction, and gets a reference into
# the graph, which it then remembers. If it has, it writes its own copy's number, and on loading
# that copy takes the place of the graph's.

_IMMUTABLE, _HEAP_TYPE = 1 << 8, 1 << 9  # among a class's flags


class Claims:
    """From `begin` to `end`, this thread's picklers reduce each of some objects once by `refer`."""

    def __init__(self, objects: list[Any], refer: Callable[[Any], Any]) -> None:
        unmet = self._unmet = {id(obj): obj for obj in objects}
        classes, thread = set(map(type, objects)) - CONTAINERS, threading.get_ident()

        def reduce(original: Callable[..., Any], obj: Any, protocol: int = 2) -> Any:
            if threading.get_ident() != thread or id(obj) not in unmet:
                return original(obj, protocol)
            return refer(unmet.pop(id(obj)))

        def install(patcher: Patcher) -> None:
            table = copyreg.dispatch_table
            for cls in classes:
                if _is_mutable(cls):
                    patcher.wrap(cls, "__reduce_ex__", reduce)
                else:
                    patcher.undo.append(lambda cls=cls: table.pop(cls, None))  # type: ignore[misc]
                    table[cls] = lambda obj: reduce(type(obj).__reduce_ex__, obj)

        self._patcher = Patcher(install, everywhere=True)

    def begin(self) -> None:
        self._patcher.hold(None)

    def end(self) -> list[Any]:
        """Return the objects that the pickler has written in its own way."""
        self._patcher.release(None)
        return list(self._unmet.values())

    __del__ = end  # if the pickler fails in between


def claimable(net: Any, objects: list[Any], split: Split, owners: Collection[int]) -> list[Any]:
    """Those of a graph's objects that can be shown to the pickler without its saving them anew.

    `owners` has the ids of the objects that hold the net.
    """
    sent = _sent_to_another_process()
    found, exported = {}, set(map(id, objects))
    for obj in objects:
        cls = type(obj)
        if cls in CONTAINERS or issubclass(cls, OPAQUE) or is_net(obj) or _is_intercepted(cls):
            continue
        if sent is not None and id(obj) not in sent and isinstance(obj, _tensors()):
            continue
        if _is_mutable(cls) or id(obj) in owners:
            found[id(obj)] = obj
    for name, value in attributes_of(net).items():
        if id(value) not in owners or id(value) not in exported:
            continue
        if _is_intercepted(type(value)):
            raise SaveError(
                f"cannot save {type(net).__name__}.{name}, which holds the net, depends on a "
                "device and has a reducer in copyreg: it might load as two objects. List it in "
                "portable_exclude, or use gpupickle.dump"
            )
        if type(value) in CONTAINERS and all(
            id(item) in found or is_net(item) for item in _ours_in(value, split)
        ):
            found[id(value)] = value  # which any pickler can write, given its items
    return list(found.values())


def _is_mutable(cls: type) -> bool:
    return cls.__flags__ & (_IMMUTABLE | _HEAP_TYPE) == _HEAP_TYPE


def _is_intercepted(cls: type) -> bool:
    """Whether a pickler may save a class's instances without asking them."""
    return cls in copyreg.dispatch_table or dotted_name(cls).startswith("torch.storage.")


def _tensors() -> Any:
    return imported("torch", "Tensor") or ()


def _ours_in(container: Any, split: Split) -> Iterable[Any]:
    parts = Holders(container, container_parts).seen.values()
    return (obj for obj in parts if id(obj) in split.ours and type(obj) not in CONTAINERS)


def _sent_to_another_process() -> dict[int, Any] | None:
    """If the pickler is multiprocessing's, what it is sending apart from nets, by id.

    It shares a tensor with the other process without asking it, which fails once the sender has
    ended. So it is shown only the tensors that it will meet anyway.
    """
    frame = next((x for x in callers() if not module_of(x).startswith("gpupickle.")), None)
    if frame is None or module_of(frame) != "multiprocessing.reduction":
        return None
    root, peek = frame.f_locals["obj"], Reducer().peek
    return Holders(root, lambda obj: () if is_net(obj) else pickled_parts(obj, peek)).seen
