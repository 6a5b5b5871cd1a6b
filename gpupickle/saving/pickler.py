"""Pickle an object graph to memory, with its arrays left out as entries of a table."""

import ast
import contextlib
import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from gpupickle.arrays.record import Record
from gpupickle.environment.versions import Versions
from gpupickle.errors import SaveError
from gpupickle.format.table import SLOTS
from gpupickle.objects.gc_pause import gc_paused
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name, pick
from gpupickle.objects.stand_ins import Missing, StandIn
from gpupickle.objects.walk import path_to
from gpupickle.saving.by_value import Definitions
from gpupickle.saving.deep import DeepPickler
from gpupickle.saving.reducer import PROTOCOL, Reducer
from gpupickle.unpickling.names import REPLACED_NAMES


def _entry() -> None:
    """Holds the memo slot in which a reader has `operator.getitem`, to index the table."""


_TABLE = object()
_SEEDS = (_entry, _TABLE, pick, *(object() for _ in range(SLOTS - 3)))
# `isinstance` recurses through this, which shows whether the stack has room for a `__getstate__`.
_NESTED = ast.literal_eval("(" * 80 + "()" + ",)" * 80)
_HINT = ". Leave it out with __getstate__ or portable_exclude, or call register_reducer for it"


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
    code_path: str = ""  # where the first of that is
    libraries: set[str] = field(default_factory=set)  # of its arrays and of what names a device
    devices: set[str] = field(default_factory=set)
    has_stand_ins: bool = False  # whether it holds stand-ins
    named: list[Any] = field(default_factory=list)  # the classes, functions and modules in it
    inherited: Versions | None = None  # those of the file that its object was read from


@gc_paused()
def pickle_graph(obj: Any, hooks: Hooks, root: Any = None) -> Graph:
    """Pickle `obj`, or raise a `SaveError` with the path, from `root`, of what is in the way."""
    root = obj if root is None else root
    reducer = Reducer(hooks.reducer_override, hooks.dispatch_table)
    builder = _GraphBuilder(hooks, reducer)
    try:
        try:
            graph = builder.build(obj, is_deep=False)
        except RecursionError:
            builder = _GraphBuilder(hooks, reducer)
            graph = builder.build(obj, is_deep=True)
    except MemoryError:
        raise
    except Exception as error:
        path, kind = path_to(root, builder.current, reducer.peek), type(builder.current).__name__
        hint = "" if isinstance(error, SaveError) else _HINT
        raise SaveError(f"cannot save {path} ({kind}): {error}{hint}") from error
    if graph.code:
        graph.code_path = path_to(root, graph.code[0], reducer.peek)
    return graph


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
            if type(reduced) in _RECIPES:
                return reduced
        return list, ()

    graph = pickle_graph(obj, Hooks(parts_only, persistent_id, by_value=False))
    graph.classes = list(reducer.rules)
    return graph


class _GraphBuilder:
    """Gives each object the reduce tuple that it is to be written as."""

    def __init__(self, hooks: Hooks, reducer: Reducer) -> None:
        self.current: Any = None
        self._hooks = hooks
        self._reducer = reducer
        self._graph = Graph()
        self._definitions = Definitions()

    def build(self, obj: Any, *, is_deep: bool) -> Graph:
        buffer, graph = io.BytesIO(), self._graph
        pickler: Any = (DeepPickler if is_deep else _FastPickler)(buffer, PROTOCOL, self._reduce)
        pickler.memo = {id(seed): (slot, seed) for slot, seed in enumerate(_SEEDS)}
        if self._hooks.persistent_id:
            pickler.persistent_id = self._hooks.persistent_id
        self.current, self._is_deep = obj, is_deep
        try:
            pickler.dump(obj)
        finally:
            graph.code = self._definitions.close()
        # PROTO goes. STOP may be counted in a frame, so a harmless opcode takes its place.
        graph.opcodes = b"".join((buffer.getbuffer()[2:-1], pickle.MEMOIZE))
        graph.classes = list(self._reducer.rules)
        graph.named += self._definitions.named
        records = [entry for entry in graph.entries if type(entry) is Record]
        graph.libraries.update(record.library for record in records)
        graph.devices.update(record.device for record in records)
        return graph

    def _reduce(self, obj: Any) -> Any:
        if recipe := _RECIPES.get(type(obj)):
            return recipe(self, obj)
        self.current = obj
        if not self._is_deep:
            isinstance(None, _NESTED)
        reduced = self._reducer(obj)
        if reduced is NotImplemented or type(reduced) is str or isinstance(obj, ModuleType):
            self._graph.named.append(obj)
        if reduced is NotImplemented:
            reduced = (
                REPLACED_NAMES.get(obj, reduced) if type(obj) in (type, FunctionType) else reduced
            )
        if reduced is NotImplemented and self._hooks.by_value:
            reduced = self._definitions.reduce(obj)
        recipe = _RECIPES.get(type(reduced))
        return recipe(self, reduced) if recipe else reduced

    def _table_entry(self, entry: Record | Name | DeviceText) -> Any:
        entries = self._graph.entries
        entries.append(entry)
        return _entry, (_TABLE, len(entries) - 1)

    def _device_value(self, value: DeviceValue) -> Any:
        self._graph.libraries.add(value.kind.partition(".")[0])
        self._graph.devices.add(value.device)
        return pick, (tuple(value), 0)

    def _stand_in(self, cls: StandIn) -> Any:
        if cls is Missing:
            return NotImplemented
        self._graph.has_stand_ins = True
        return self._reduce(cls.__saved_as__)


_RECIPES: dict[type, Callable[[_GraphBuilder, Any], Any]] = {
    **dict.fromkeys((Record, Name, DeviceText), _GraphBuilder._table_entry),
    Call: lambda _, call: call.reduced,
    DeviceValue: _GraphBuilder._device_value,
    StandIn: _GraphBuilder._stand_in,
}


class _FastPickler(pickle.Pickler):
    def __init__(self, file: Any, protocol: int, reduce: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol)
        self.reducer_override = reduce  # type: ignore[method-assign]
