"""Pickle an object graph to memory, with its arrays left out as entries of a table."""

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any

from gpupickle.arrays.record import Record
from gpupickle.errors import SaveError
from gpupickle.format import table
from gpupickle.objects.recipes import DeviceText, DeviceValue, Name, pick
from gpupickle.saving.builder import RECIPES, Builder
from gpupickle.saving.builder import Graph as Graph
from gpupickle.saving.builder import Hooks as Hooks
from gpupickle.saving.options import PROTOCOL
from gpupickle.saving.reducer import Reducer
from gpupickle.saving.refills import Refills, TooLateError
from gpupickle.saving.sharing import settle


def _entry() -> None:
    """Holds the memo slot in which a reader has `operator.getitem`, to index the table."""


_TABLE = object()
_SEEDS = (_entry, _TABLE, pick, *(object() for _ in range(table.SLOTS - 3)))


def pickle_graph(obj: Any, hooks: Hooks, root: Any = None) -> Graph:
    """Pickle `obj`, or raise a `SaveError` with the path, from `root`, of what is in the way."""
    root, refills = obj if root is None else root, Refills()
    try:
        return _GraphBuilder(hooks, refills).build(obj, root)
    except SaveError as error:
        if not isinstance(error.__cause__, TooLateError):
            raise
    return _GraphBuilder(hooks, refills.anew()).build(obj, root)


def preview_graph(obj: Any, persistent_id: Callable[[Any], Any] | None = None) -> Graph:
    """Find an object's classes, libraries and devices, without running a user's `__getstate__`.

    This tells whether the object needs us, or can be left to another pickler.
    """
    reducer = Reducer()

    def parts_only(part: Any) -> Any:
        if part is list:
            return NotImplemented
        with contextlib.suppress(Exception):  # whoever saves the object will say what is wrong
            reduced = reducer.peek(part)
            if type(reduced) is tuple:
                return list, (), (reduced[:3], *(list(each or ()) for each in reduced[3:5]))
            if type(reduced) in RECIPES:
                return reduced
        return list, ()

    builder = _GraphBuilder(Hooks(parts_only, persistent_id, by_value=False))
    graph = builder.build(obj, obj)
    graph.classes = list(reducer.rules)
    return graph


class _GraphBuilder(Builder):
    """Writes arrays, names and device strings as entries of the table."""

    def __init__(self, hooks: Hooks, refills: Refills | None = None) -> None:
        """Without `refills` the arrays' values are not wanted."""
        super().__init__(hooks, Reducer(hooks.reducer_override, hooks.dispatch_table))
        self._refills = refills or Refills()
        if refills:
            self.reducer.before_users_code = refills.before_users_code

    def write(self, obj: Any) -> None:
        buffer, graph = io.BytesIO(), self.graph
        pickler = self.new_pickler(buffer, PROTOCOL)
        pickler.memo = {id(seed): (slot, seed) for slot, seed in enumerate(_SEEDS)}
        pickler.dump(obj)
        records = {n: entry for n, entry in enumerate(graph.entries) if type(entry) is Record}
        start = table.set_read_only(settle(records, self.reducer.unshared, self._refills, obj))
        for number, record in records.items():
            graph.entries[number] = record
            graph.libraries.add(record.library)
            graph.devices.add(record.device)
        # PROTO goes. STOP may be counted in a frame, so a harmless opcode takes its place.
        graph.opcodes = b"".join((start, buffer.getbuffer()[2:-1], pickle.MEMOIZE))

    def _write_entry(self, entry: Record | Name | DeviceText) -> Any:
        entries = self.graph.entries
        entries.append(entry)
        return _entry, (_TABLE, len(entries) - 1)

    write_name = write_device_text = _write_entry

    def write_record(self, record: Record) -> Any:
        if self.reducer.has_met_users_code:
            self._refills.meet(record)
        return self._write_entry(record)

    def write_device_value(self, value: DeviceValue) -> Any:
        self.graph.libraries.add(value.kind.partition(".")[0])
        self.graph.devices.add(value.device)
        return pick, (tuple(value), 0)
