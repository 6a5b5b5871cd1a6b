"""Drive a pickler over an object: what every kind of save has in common."""

import io
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from gpupickle.arrays.record import Record
from gpupickle.errors import SaveError
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.pickled import path_to
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.stubs import Missing, StubType
from gpupickle.patching import gc_paused
from gpupickle.saving.reducer import Reducer
from gpupickle.stored_code.save import Definitions
from gpupickle.unpickling.names import REPLACED_NAMES
from gpupickle.versions import Versions

# The kinds of value that only our picklers can write, and the `Builder`'s method for each.
RECIPES = {
    Record: "write_record",
    Name: "write_name",
    DeviceText: "write_device_text",
    DeviceValue: "write_device_value",
    Call: "write_call",
    StubType: "write_stub",
}
_HINT = ". Leave it out with __getstate__ or portable_exclude, or call register_reducer for it"
# Programs catch pickle's failures by these, so ours is also of the kind that caused it.
_ERRORS = {
    cause: type(
        "SaveError",
        (SaveError, cause),
        {"__module__": "gpupickle", "__reduce__": lambda error: (SaveError, error.args)},
    )
    for cause in (TypeError, AttributeError, ValueError, RuntimeError)
}


@dataclass(frozen=True)
class Hooks:
    """What the caller adds to a save: the first three are named as on `pickle.Pickler`."""

    reducer_override: Callable[[Any], Any] | None = None
    persistent_id: Callable[[Any], Any] | None = None
    dispatch_table: Mapping[type, Callable[[Any], Any]] | None = None
    by_value: bool = True
    keep_globals: Collection[str] = ()
    is_lenient: bool = False  # whether a script's code may lose what cannot be pickled
    annexes: Sequence[Any] = ()  # those of the file that the object was read from, as stubs


@dataclass
class Graph:
    """Opcodes that leave the object on the stack, and what they expect to find in the table."""

    opcodes: bytes = b""
    entries: list[Record | Name | DeviceText] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)  # of the objects in it
    code: list[Any] = field(default_factory=list)  # what was stored as bytecode
    code_path: str = ""  # where the first of that is
    lost_code: str = ""  # why the code of the user's modules could not be stored
    libraries: set[str] = field(default_factory=set)  # of its arrays and of what names a device
    devices: set[str] = field(default_factory=set)
    has_stubs: bool = False  # whether it holds stubs
    named: list[Any] = field(default_factory=list)  # the classes, functions and modules in it
    inherited: Versions | None = None  # those of the file that its object was read from
    is_plain: bool = False  # whether the opcodes are a whole, ordinary pickle, which has no table


class Builder:
    """Gives each object the reduce tuple that it is to be written as. A subclass writes recipes."""

    def __init__(self, hooks: Hooks, reducer: Reducer) -> None:
        self.graph = Graph()
        self.reducer = reducer
        self._hooks = hooks
        self.definitions = Definitions(None, reducer, (), False)
        self.current: Any = None
        self._is_deep = False

    @gc_paused
    def build(self, obj: Any, root: Any) -> Graph:
        """Pickle `obj`, or raise a `SaveError` with the path, from `root`, of what fails."""
        try:
            try:
                self._attempt(obj, root, is_deep=False)
            except RecursionError:
                self._attempt(obj, root, is_deep=True)
        except MemoryError:
            raise
        except Exception as error:
            culprit = self.current
            path, kind = path_to(root, culprit, self.reducer.peek), type(culprit).__name__
            hint = "" if isinstance(error, SaveError) else _HINT
            cls = next((ours for its, ours in _ERRORS.items() if isinstance(error, its)), SaveError)
            raise cls(f"cannot save {path} ({kind}): {error}{hint}") from error
        self.graph.classes = list(self.reducer.rules)
        if self.graph.code:
            self.graph.code_path = path_to(root, self.graph.code[0], self.reducer.peek)
        return self.graph

    def _attempt(self, obj: Any, root: Any, *, is_deep: bool) -> None:
        self.graph, hooks = Graph(), self._hooks
        self.definitions = Definitions(root, self.reducer, hooks.keep_globals, hooks.is_lenient)
        self.current, self._is_deep = obj, is_deep
        self.reducer.begin()
        try:
            self.write(obj)
        finally:
            self.graph.code, named = self.definitions.close()
            self.graph.named += named

    def write(self, obj: Any) -> None:
        """Fill the graph."""
        raise NotImplementedError

    def new_pickler(
        self, file: io.BytesIO, protocol: int, *, is_for_annex: bool = False, **options: Any
    ) -> Any:
        kind = DeepPickler if self._is_deep else _FastPickler
        pickler: Any = kind(file, protocol, self.reduce, **options)
        if self._hooks.persistent_id and not is_for_annex:
            pickler.persistent_id = self._hooks.persistent_id
        return pickler

    def reduce(self, obj: Any) -> Any:
        if type(obj) not in RECIPES:
            self.current = obj
            reduced = self.reducer.for_pickler(obj)
            if type(reduced) is Record:  # as thousands are, in a large state dict
                return self.write_record(reduced)
            if reduced is NotImplemented or type(reduced) is str or isinstance(obj, ModuleType):
                reduced = self._reduce_named(obj, reduced)
            if type(reduced) not in RECIPES:
                return reduced
            obj = reduced
        return getattr(self, RECIPES[type(obj)])(obj)

    def _reduce_named(self, obj: Any, reduced: Any) -> Any:
        """Reduce a class, a function or a module: by a name if one will do, or else by value."""
        self.graph.named.append(obj)
        if reduced is NotImplemented and (type(obj) is type or type(obj) is FunctionType):
            reduced = REPLACED_NAMES.get(obj, reduced)
        return self.definitions.reduce(obj, reduced) if self._hooks.by_value else reduced

    def write_record(self, record: Record) -> Any:
        raise NotImplementedError

    def write_call(self, call: Call) -> Any:
        return call.reduced

    def write_stub(self, cls: StubType) -> Any:
        if cls is Missing:
            return NotImplemented
        self.graph.has_stubs = True
        return self.reduce(cls.__saved_as__)


class _FastPickler(pickle.Pickler):
    def __init__(
        self, file: Any, protocol: int, reduce: Callable[[Any], Any], **options: Any
    ) -> None:
        super().__init__(file, protocol, **options)
        self.reducer_override = reduce  # type: ignore[method-assign]


# A pickler for objects that are nested more deeply than the recursion limit allows.

MAX_DEPTH = 1_000_000

_PythonPickler: Any = pickle._Pickler
_WITH_OPCODES = (ATOMS - {complex}) | {
    dict,
    list,
    tuple,
    set,
    frozenset,
    bytearray,
    pickle.PickleBuffer,
}


class DeepPickler(_PythonPickler):  # type: ignore[misc]
    """Python's pickler without its recursion.

    Saving one object only lists its steps: bytes to write, and parts to save. A loop then takes
    them in order. Raising the recursion limit would affect the whole program.
    """

    def __init__(
        self, file: Any, protocol: int, reduce: Callable[[Any], Any], **options: Any
    ) -> None:
        super().__init__(file, protocol, **options)
        self._write_now, self._reduce = file.write, reduce
        self._steps: list[tuple[Any, ...]] = []

    def dump(self, obj: Any) -> None:
        if self.proto >= 2:
            self._write_now(pickle.PROTO + bytes([self.proto]))
        self.write = self._write_large_bytes = self._write_later
        pending: list[tuple[int, tuple[Any, ...]]] = [(0, (super().save, obj))]
        try:
            while pending:
                depth, (action, *args) = pending.pop()
                if depth > MAX_DEPTH:
                    raise SaveError(f"it is nested more than {MAX_DEPTH:,} levels deep")
                self._steps = []
                action(*args)
                pending += [(depth + 1, step) for step in reversed(self._steps)]
        finally:
            del self.write, self._write_large_bytes, self._steps  # which refer back to the pickler
        self._write_now(pickle.STOP)

    def reducer_override(self, obj: Any) -> Any:
        """Reduce what C's pickler would ask about. Python's also asks about dicts and lists."""
        return NotImplemented if type(obj) in _WITH_OPCODES else self._reduce(obj)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        self._steps.append((super().save, obj, save_persistent_id))

    def memoize(self, obj: Any) -> None:
        self._steps.append((self._memoize_now, obj))

    def _write_later(self, *chunks: bytes) -> None:
        self._steps += [(self._write_now, chunk) for chunk in chunks]

    def _memoize_now(self, obj: Any) -> None:
        if id(obj) in self.memo:  # one of its own parts held it, and has made it already
            self._write_now(pickle.POP + self.get(self.memo[id(obj)][0]))
        else:
            super().memoize(obj)
