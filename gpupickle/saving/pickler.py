"""Pickle an object graph to memory, with its arrays left out as entries of a table."""

import contextvars
import io
import pickle
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from gpupickle.arrays.record import Record
from gpupickle.errors import SaveError
from gpupickle.format.table import SLOTS
from gpupickle.objects.gc_pause import collector_paused
from gpupickle.objects.recipes import Bound, Call, DeviceText, Name, pick
from gpupickle.objects.stand_ins import StandIn
from gpupickle.objects.walk import ATOMS, path_to
from gpupickle.registry import replaced_name
from gpupickle.saving.by_value import Definitions
from gpupickle.saving.reducer import PROTOCOL, Reducer

MAX_DEPTH = 1_000_000
_LEVELS_PER_THREAD = 100
_WITH_OPCODES = (ATOMS - {complex}) | {dict, list, tuple, set, frozenset, bytearray}


def _entry() -> None:
    """Holds the memo slot in which a reader has `operator.getitem`, to index the table."""


_TABLE = object()
_SEEDS = (_entry, _TABLE, pick, *(object() for _ in range(SLOTS - 3)))


@dataclass(frozen=True)
class Hooks:
    """What the caller adds to a save: the first three are named as on `pickle.Pickler`."""

    reducer_override: Callable[[Any], Any] | None = None
    persistent_id: Callable[[Any], Any] | None = None
    dispatch_table: Mapping[type, Callable[[Any], Any]] | None = None
    by_value: bool = True


@dataclass
class Graph:
    """Opcodes that leave the object on the stack, and what they expect to find in the table."""

    opcodes: bytes = b""
    entries: list[Record | Name | DeviceText] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)  # of the objects in it
    code: list[Any] = field(default_factory=list)  # what was stored by value
    libraries: set[str] = field(default_factory=set)  # of its arrays and of what names a device
    devices: set[str] = field(default_factory=set)
    relayed: bool = False  # whether it holds stand-ins


@collector_paused()
def pickle_graph(obj: Any, hooks: Hooks, root: Any = None) -> Graph:
    """Pickle `obj`, or raise a `SaveError` with the path, from `root`, of what is in the way."""
    speller = _Speller(hooks)
    try:
        try:
            return speller.run(_FastPickler, obj)
        except RecursionError:
            speller = _Speller(hooks)
            return speller.run(_DeepPickler, obj)
    except MemoryError:
        raise
    except Exception as error:
        culprit = speller.current
        path = path_to(obj if root is None else root, culprit, speller.reduce)
        hint = "" if isinstance(error, SaveError) else _HINT
        raise SaveError(f"cannot save {path} ({type(culprit).__name__}): {error}{hint}") from error


_HINT = ". Leave it out with __getstate__ or portable_exclude, or call register_reducer for it"


class _Speller:
    """Gives each object the reduce tuple that it is to be written as."""

    def __init__(self, hooks: Hooks) -> None:
        self.reduce = Reducer(hooks.dispatch_table)
        self.current: Any = None
        self._hooks = hooks
        self._graph = Graph()
        self._definitions = Definitions()
        self._forms: dict[type, Callable[[Any], Any]] = {
            Record: self._tabled,
            Name: self._tabled,
            DeviceText: self._tabled,
            Call: lambda call: call.reduced,
            Bound: self._bound,
            StandIn: self._stand_in,
        }

    def run(self, kind: Any, obj: Any) -> Graph:
        buffer = io.BytesIO()
        pickler = kind(buffer, PROTOCOL)
        pickler.memo = {id(seed): (slot, seed) for slot, seed in enumerate(_SEEDS)}
        pickler.reducer_override = self._spell if kind is _FastPickler else self._spell_as_c_asks
        if self._hooks.persistent_id:
            pickler.persistent_id = self._hooks.persistent_id
        self.current = obj
        pickler.dump(obj)
        # PROTO goes. STOP may be counted in a frame, so a harmless opcode takes its place.
        self._graph.opcodes = b"".join((buffer.getbuffer()[2:-1], pickle.MEMOIZE))
        self._graph.classes = list(self.reduce.ways)
        self._graph.code = self._definitions.defined
        records = [entry for entry in self._graph.entries if type(entry) is Record]
        self._graph.libraries.update(record.library for record in records)
        self._graph.devices.update(record.device for record in records)
        return self._graph

    def _spell_as_c_asks(self, obj: Any) -> Any:
        """The Python pickler, unlike the C one, also asks about the types that have opcodes."""
        return NotImplemented if type(obj) in _WITH_OPCODES else self._spell(obj)

    def _spell(self, obj: Any) -> Any:
        form = self._forms.get(type(obj))
        if form:
            return form(obj)
        self.current = obj
        override = self._hooks.reducer_override
        reduced = override(obj) if override else NotImplemented
        if reduced is NotImplemented and type(obj) is not FunctionType:
            reduced = self.reduce(obj)
        if reduced is NotImplemented and (name := replaced_name(obj)):
            reduced = Name(*name.rsplit(".", 1))
        if reduced is NotImplemented and self._hooks.by_value:
            reduced = self._definitions.reduce(obj)
        form = self._forms.get(type(reduced))
        return form(reduced) if form else reduced

    def _tabled(self, entry: Record | Name | DeviceText) -> Any:
        entries = self._graph.entries
        entries.append(entry)
        return _entry, (_TABLE, len(entries) - 1)

    def _bound(self, bound: Bound) -> Any:
        self._graph.libraries.add(bound.kind.partition(".")[0])
        self._graph.devices.add(bound.device)
        return pick, (tuple(bound), 0)

    def _stand_in(self, cls: StandIn) -> Any:
        self._graph.relayed = True
        return self._spell(cls.__spelling__)


class _FastPickler(pickle.Pickler):
    """The C pickler, with room for attributes."""


_PythonPickler: Any = pickle._Pickler


class _DeepPickler(_PythonPickler):  # type: ignore[misc]
    """A pickler for graphs deeper than the recursion limit.

    The limit counts each thread's calls apart, so it hands over to a new thread every so many
    levels. Raising the limit would affect the whole program, and could overflow the C stack.
    """

    _depth = 0

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        hand_over = self._depth % _LEVELS_PER_THREAD == 0
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise SaveError(f"it is nested more than {MAX_DEPTH:,} levels deep")
        if hand_over and type(obj) not in ATOMS and id(obj) not in self.memo:
            self._save_on_new_thread(obj, save_persistent_id)
        else:
            super().save(obj, save_persistent_id)
        self._depth -= 1

    def _save_on_new_thread(self, *args: Any) -> None:
        failures: list[BaseException] = []
        save = super().save

        def run() -> None:
            try:
                save(*args)
            except BaseException as error:
                failures.append(error)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise SaveError(f"it is nested too deeply, at {self._depth:,} levels") from error
        thread.join()
        if failures:
            raise failures[0].with_traceback(None)  # which would grow by every level
