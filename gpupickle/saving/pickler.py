"""Pickle an object: with its arrays left out as entries of a table, or else plainly."""

import contextlib
import functools
import importlib
import io
import operator
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gpupickle.arrays.library import is_host, kind_of
from gpupickle.arrays.record import Record
from gpupickle.errors import SaveError
from gpupickle.format import table
from gpupickle.format.framing import PROTOCOL, wrap_annex
from gpupickle.format.index import Global
from gpupickle.imports import import_name, imported
from gpupickle.objects.recipes import DeviceText, DeviceValue, Name, pick
from gpupickle.registry import PlainSave
from gpupickle.saving.builder import RECIPES, Builder
from gpupickle.saving.builder import Graph as Graph
from gpupickle.saving.builder import Hooks as Hooks
from gpupickle.saving.options import BufferCallback, SaveOptions
from gpupickle.saving.reducer import Reducer
from gpupickle.saving.sharing import Refills, TooLateError, settle
from gpupickle.stored_code.load import Definition

# Pickle an object graph to memory, with its arrays left out as entries of a table.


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
    reducer, named = Reducer(), []

    def parts_only(part: Any) -> Any:
        if part is list:
            return NotImplemented
        if type(part) is FunctionType or isinstance(part, type):
            named.append(part)
        with contextlib.suppress(Exception):  # whoever saves the object will say what is wrong
            reduced = reducer.peek(part)
            if type(reduced) is tuple:
                return list, (), (reduced[:3], *(list(each or ()) for each in reduced[3:5]))
            if type(reduced) in RECIPES:
                return reduced
        return list, ()

    builder = _GraphBuilder(Hooks(parts_only, persistent_id, by_value=False))
    graph = builder.build(obj, obj)
    graph.classes, graph.named = list(reducer.rules), named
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
        graph, opcodes = self.graph, self._opcodes(obj)
        annexes = [self._new_annex()] if self.definitions.needs_annex else []
        annexes += map(self._carried_annex, filter(self._is_needed, self._hooks.annexes))
        records = {n: entry for n, entry in enumerate(graph.entries) if type(entry) is Record}
        start = table.set_read_only(settle(records, self.reducer.unshared, self._refills, obj))
        for number, record in records.items():
            graph.entries[number] = record
            graph.libraries.add(record.library)
            graph.devices.add(record.device)
        graph.opcodes = b"".join((*annexes, start, *opcodes))

    def _opcodes(self, obj: Any, **options: bool) -> tuple[memoryview, bytes]:
        pickler = self.new_pickler(buffer := io.BytesIO(), PROTOCOL, **options)
        pickler.memo = {id(seed): (slot, seed) for slot, seed in enumerate(_SEEDS)}
        pickler.dump(obj)
        # PROTO goes. STOP may be counted in a frame, so a harmless opcode takes its place.
        return buffer.getbuffer()[2:-1], pickle.MEMOIZE

    def _new_annex(self) -> bytes:
        """The code of the user's modules. The object is saved even if that cannot be."""

        def pickle_contents(contents: Any) -> tuple[bytes, list[Any]]:
            return b"".join(self._opcodes(contents, is_for_annex=True)), self.graph.entries

        entries, self.graph.entries = self.graph.entries, []
        self.reducer.begin()
        try:
            parts = self.definitions.writer.annex(pickle_contents)
        except Exception as error:
            if isinstance(error, MemoryError) or (
                type(error) is RecursionError and not self._is_deep
            ):
                raise
            self.graph.lost_code = repr(error)
            return b""
        finally:
            self.graph.entries = entries
        return self._annex(*parts)

    def _is_needed(self, annex: Any) -> bool:
        """Whether the object, which may be only a part of the one that was read, has its names."""
        names = (entry for entry in self.graph.entries if type(entry) is Name)
        is_named = any(annex.holds(name.module, name.qualname) for name in names)
        return is_named or bool(annex.modules) or Definition in self.reducer.rules

    def _carried_annex(self, annex: Any) -> bytes:
        own = [
            Name(*x) if type(x) is Global else x if isinstance(x, str) else self.reducer.peek(x)
            for x in annex.table
        ]
        return self._annex(annex.head, annex.graph, own)

    def _annex(self, head: dict[str, Any], opcodes: bytes, own: list[Any]) -> bytes:
        """Its arrays and devices join the graph's. Its names must not: pickle would import them."""
        rows = [
            [x.module, x.qualname] if type(x) is Name else self._write_entry(x)[1][1] for x in own
        ]
        return wrap_annex({**head, "table": rows}, opcodes)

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


# Write an ordinary pickle of any protocol: device-free, but with none of our own parts.


def pickle_plainly(obj: Any, hooks: Hooks, options: SaveOptions) -> Graph:
    """Pickle `obj` with its arrays inline, as they would be on the CPU."""
    callback = options.buffer_callback and _asking_once(options.buffer_callback)
    return _PlainBuilder(
        obj,
        hooks,
        options.protocol_number,
        fix_imports=options.fix_imports,
        buffer_callback=callback,
    ).build(obj, obj)


def _certain_arrays(root: Any, hooks: Hooks) -> list[Record]:
    """The arrays under `root` that no user's code could leave out of a save."""
    reducer = Reducer(dispatch_table=hooks.dispatch_table)
    graph = preview_graph(root, lambda part: 0 if reducer.is_users(type(part)) else None)
    return [entry for entry in graph.entries if type(entry) is Record]


def _asking_once(callback: BufferCallback) -> BufferCallback:
    """Hand over no buffer twice, although a deep object is pickled a second time."""
    answers: dict[int, tuple[Any, Any]] = {}

    def ask(buffer: Any) -> Any:
        if id(buffer) not in answers:
            answers[id(buffer)] = buffer, callback(buffer)
        return answers[id(buffer)][1]

    return ask


class _PlainBuilder(Builder):
    """Writes each recipe as the value that it has on the CPU."""

    def __init__(self, root: Any, hooks: Hooks, protocol: int, **options: Any) -> None:
        plain = PlainSave(protocol, {}, functools.cache(lambda: _certain_arrays(root, hooks)))
        super().__init__(hooks, Reducer(hooks.reducer_override, hooks.dispatch_table, plain))
        self._root = root
        self._protocol = protocol
        self._options = options
        self._kinds: set[str] | None = None  # of the devices that hold arrays

    def write(self, obj: Any) -> None:
        self.new_pickler(buffer := io.BytesIO(), self._protocol, **self._options).dump(obj)
        self.graph.opcodes, self.graph.is_plain = buffer.getvalue(), True

    def reduce(self, obj: Any) -> Any:
        reduced = super().reduce(obj)
        if type(reduced) is tuple and reduced and type(reduced[0]) is Name:
            return _imported(reduced[0]), *reduced[1:]
        return reduced

    def write_record(self, record: Record) -> Any:
        if record.library == "torch":
            raise SaveError("this tensor can be saved only in our own format: leave protocol out")
        return self.reduce(record.to_numpy())

    def write_name(self, name: Name) -> Any:
        code = _imported(name)
        if code is not self.current:
            return _as_it_is(code)
        if imported(code.__module__, code.__qualname__) is code:
            return NotImplemented  # for the pickler to write by that name
        return getattr, (importlib.import_module(name.module), name.qualname)

    def write_device_value(self, value: DeviceValue) -> Any:
        on_host = on_cpu(value, self._holds_arrays)
        return self.reduce(on_host) if type(on_host) in RECIPES else _as_it_is(on_host)

    def write_device_text(self, text: DeviceText) -> Any:
        return str, (on_cpu(text, self._holds_arrays),)

    def _holds_arrays(self, kind: str) -> bool:
        if self._kinds is None:
            entries = preview_graph(self._root).entries
            self._kinds = {kind_of(entry.device) for entry in entries if type(entry) is Record}
        return kind in self._kinds


def on_cpu(value: Any, holds_arrays: Callable[[str], bool]) -> Any:
    """What a value that depends on a device is, in a file whose arrays all load on the CPU.

    A string follows the arrays only if `holds_arrays` says so of its kind of device.
    """
    while isinstance(value, DeviceValue):
        value = value.on_host
    if not isinstance(value, DeviceText):
        return value
    return "cpu" if not is_host(value) and holds_arrays(kind_of(value)) else str(value)


def _as_it_is(value: Any) -> Any:
    return operator.getitem, ((value,), 0)


def _imported(name: Name) -> Any:
    try:
        return import_name(name.module, name.qualname)
    except (ImportError, AttributeError) as error:
        raise SaveError(
            f"{name.module}.{name.qualname} is missing here, so only our own format can name it: "
            "leave protocol out"
        ) from error
