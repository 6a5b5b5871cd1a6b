"""The opcode loop for pickles that need more than `find_class`.

The C unpickler cannot be told to repair a state, to make a stub of a class, or to say where it
was when it failed. This one can, at the cost of being Python.
"""

import _compat_pickle
import copyreg
import functools
import itertools
import operator
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, ClassVar

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.library import KeyArray
from gpupickle.errors import DamagedFileError, GPUPickleError, LoadError, TooLargeError, warn
from gpupickle.files.source import Source
from gpupickle.format import table
from gpupickle.format.index import Index
from gpupickle.imports import dotted_name, file_of, name_of_code, package_of
from gpupickle.objects import stubs
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.recipes import DeviceValue, is_remembered
from gpupickle.objects.stubs import ENTRIES, ITEMS, Missing, RuleFinder, StubType, is_stub
from gpupickle.objects.walk import Step, walk
from gpupickle.registry import NAME_RULES, Placeholder, ReplaceWith, TypeRule
from gpupickle.unpickling import bytecode_version
from gpupickle.unpickling.other_versions import note_stated_version
from gpupickle.unpickling.session import Session
from gpupickle.unpickling.upgrades import Upgrader
from gpupickle.versions import installed_by

_PythonUnpickler: Any = pickle._Unpickler
_OVERRIDDEN = (
    *("reduce", "newobj", "newobj_ex", "build", "append", "appends", "setitem", "setitems"),
    *("bytearray8", "frame", "pop"),
)
_LONGEST_PLACE = 8


class OpcodeLoop(_PythonUnpickler):  # type: ignore[misc]
    """Runs one pickle from a source. Everything it does to an object is a method to override."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_PythonUnpickler.dispatch)

    def __init__(
        self,
        source: Source,
        session: Session,
        persistent_load: Callable[[Any], Any] | None = None,
        index: Index | None = None,
    ) -> None:
        """With an `index`, the pickle is a graph of ours, whose device fields are marked."""
        super().__init__(source, buffers=session.options.buffers)
        self.source = source
        self.session = session
        self._is_ours = index is not None
        self._makes_stubs = session.options.missing == "stub"
        self._repairs = index is None or index.has_stubs
        self._persistent_load = persistent_load or session.options.persistent_load
        self._rule_of = session.local(RuleFinder)
        self._follower = session.follower
        self.upgrader = session.local(Upgrader)
        self.read, self.readline = source.read, source.readline
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append
        self.proto = 0

    def load(self) -> Any:
        read, dispatch = self.read, self.dispatch
        try:
            with self.session.running(self):
                for _ in self.session.budget.opcodes:
                    if (opcode := read(1)) == pickle.STOP:
                        return self.stack.pop()
                    dispatch.get(opcode[0], _unknown_opcode)(self)
            raise TooLargeError(
                "it runs more pickle opcodes than the limit; "
                "if that is expected, pass limits={'opcodes': ...}"
            )
        except (GPUPickleError, OSError, MemoryError, Warning):  # which may have been made errors
            raise
        except Exception as error:
            raise DamagedFileError(f"the pickle is damaged {self.place()}: {error!r}") from error

    def place(self) -> str:
        """The keys and attributes that were being filled, as far as the stacks tell."""
        keys = []
        below: Any = None
        for stack in (*self.metastack, self.stack):
            if isinstance(below, dict):  # within SETITEMS, where keys and values alternate
                keys += [key for key in stack[::2] if type(key) is str][-1:]
            else:  # a lone SETITEM has its key right above its dict
                pairs = itertools.pairwise(stack)
                keys += [key for into, key in pairs if type(key) is str and isinstance(into, dict)]
            below = stack[-1] if stack else None
        path = ".".join(key[:40] for key in keys[-_LONGEST_PLACE:] if key != "_modules")
        return f"at {path}" if path else f"near byte {self.source.position:,}"

    # What a pickle can do

    def find_class(self, module: str, qualname: str) -> Any:
        if self.proto < 3 and self.session.options.fix_imports:
            modern = _compat_pickle.IMPORT_MAPPING.get(module, module), qualname
            module, qualname = _compat_pickle.NAME_MAPPING.get((module, qualname), modern)
        return self.session.names.find_class(module, qualname)

    def persistent_load(self, pid: Any) -> Any:
        if self._persistent_load is None:
            raise LoadError(
                f"it refers to an object outside the file {self.place()}; "
                "subclass gpupickle.Unpickler and give it a persistent_load method"
            )
        return self._attempt("fetching a stored object", self._persistent_load, pid)

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        if function is operator.getitem and args and is_remembered(args[0]):
            return self._recall(*args[0])
        if isinstance(function, type) or function is pickle.loads:
            name = f"{function.__module__}.{function.__qualname__}"
            function = NAME_RULES.named(name).call or function
        if is_stub(function):
            return stubs.construct(function, args, None, "call")
        if function is CodeType and (writer := bytecode_version.foreign_writer(args)):
            return self._refuse_bytecode(writer, args)
        # The call may take a dict apart, and a stub is to have it whole.
        dicts = [(d, d.copy()) for d in args if type(d) is dict] if self._makes_stubs else []
        failed = function
        try:
            made = self._attempt(f"calling {describe(function)}", function, *args)
            failed = type(made)
            if self._makes_stubs:
                self._check_whole(made, [args, *([*old.values()] for _, old in dicts)])
        except LoadError as error:
            for given, old in dicts:
                given.update(old)
            like = next(filter(is_stub, args), None)
            if like is None or type(error) is not LoadError:
                like = self._instead_of(failed, error)
            return stubs.construct(function, args, None, "call", like=like)
        if type(made) is function:
            self._note(made, args)
        elif isinstance(made, tuple) and args and type(made) is args[0]:  # as protocol 0 makes one
            self._note(made, made)
        return made

    def _recall(self, on_host: Any, _: str, kind: str, device: str) -> Any:
        """Place a value that `portable()` saved for the CPU, with a note of where it had been."""
        placer = self.session.placer
        if isinstance(on_host, np.ndarray | LazyArray):
            return placer.array(on_host, kind, device)
        return placer.bind(DeviceValue(on_host, kind, device))

    def _note(self, obj: Any, values: Iterable[Any]) -> None:
        if not self._is_ours:
            self._follower.note(obj, values)
        elif self._repairs and isinstance(obj, tuple):  # whose writer may not have known its fields
            self._follower.note(obj, (value for value in values if id(value) not in self._marked))

    @functools.cached_property
    def _marked(self) -> set[int]:
        """The ids of the table's entries, among which the device strings are placed already."""
        return set(map(id, self.memo[table.TABLE]))

    def _check_whole(self, obj: Any, parts: Any) -> None:
        if part := _vital_stub(obj, parts):
            raise LoadError(f"{describe(type(obj))} cannot work without its {describe(part)}")

    def _instead_of(self, code: Any, error: LoadError) -> StubType:
        """With missing="stub", give a stub for code that has failed. Otherwise raise its error."""
        name = name_of_code(code)
        if not self._makes_stubs or type(error) is not LoadError:
            raise error
        if name is None or name[0].startswith("gpupickle.") or code is np.ndarray:
            raise error  # these fail only over damage
        warn(f"a stub takes the place of an object, because {error}")
        return stubs.make_stub(*name)

    def _refuse_bytecode(self, writer: str, args: tuple[Any, ...]) -> Any:
        name = bytecode_version.function_name(args)
        reason = f"stored as bytecode of {writer}, which {bytecode_version.HERE} cannot run"
        self.session.names.note_missing(f"<code>.{name}", reason)
        return stubs.make_stub("types", "CodeType")(*args)

    def new(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_stub(cls):
            return stubs.construct(cls, args, kwargs, "new")
        made = self._attempt(f"making {describe(cls)}", lambda: cls.__new__(cls, *args, **kwargs))
        if args or kwargs:
            self._note(made, (*args, *kwargs.values()))
        return made

    def build(self, obj: Any, state: Any) -> Any:
        """Give `obj` its state. Returns the object, or another that takes its place."""
        what = f"restoring {describe(type(obj))}"
        note_stated_version(self.session, obj, state)
        if isinstance(obj, Placeholder):
            return self._attempt(what, obj.finish, state)
        rule = self._rule_of(obj, state)
        try:
            if self._makes_stubs:
                self._check_whole(obj, state)
            for mend in self.mends(obj, rule):
                state = self._attempt(what, mend, obj, state)
                if type(state) is ReplaceWith:
                    return state.value
            if not self._is_ours:
                self._attempt(what, self._follower.before_state, obj, state, rule.device_fields)
            self._attempt(what, self.set_state, obj, state)
        except LoadError as error:
            obj = stubs.construct(self._instead_of(type(obj), error), (), None, "new")
            stubs.set_state(obj, state)
        is_whole = self.session.is_lazy or not isinstance(obj, Missing)
        if rule.as_device_value and is_whole and not self._is_ours:
            return self.session.placer.bind(self._attempt(what, rule.as_device_value, obj))
        return obj

    def mends(self, obj: Any, rule: TypeRule) -> tuple[Callable[[Any, Any], Any], ...]:
        """The functions that a state passes through. What we saved live needs no repair.

        Any file may need upgrades.
        """
        repairs = rule.repair if self._repairs or isinstance(obj, Missing) else ()
        return (*repairs, self.upgrader) if self.upgrader.rows_for(type(obj)) else repairs

    def check_change(self, obj: Any, state: Any = None) -> None:
        """Raise if the file may not modify `obj`, or may not give it these attributes."""

    def set_state(self, obj: Any, state: Any) -> None:
        if isinstance(obj, Missing):
            stubs.set_state(obj, state)
        elif not isinstance(obj, StubType):
            self.stack += (obj, state)
            try:
                _PythonUnpickler.load_build(self)
            finally:
                self.stack.pop()

    def extend(self, obj: Any, items: list[Any]) -> None:
        if isinstance(obj, Missing):
            obj.__dict__.setdefault(ITEMS, []).extend(items)
        elif hasattr(obj, "extend"):
            obj.extend(items)
        else:
            for item in items:
                obj.append(item)

    def update(self, obj: Any, items: list[Any]) -> None:
        """Set the items of a mapping from a list in which keys and values alternate."""
        if isinstance(obj, Missing):
            obj = obj.__dict__.setdefault(ENTRIES, {})
        elif type(obj) not in {dict, OrderedDict}:
            self._note(obj, items[1::2])
        for key, value in zip(items[::2], items[1::2], strict=True):
            obj[key.view(KeyArray) if type(key) is np.ndarray else key] = value  # once a tensor

    def _attempt(self, what: str, function: Callable[..., Any], /, *args: Any) -> Any:
        """Call a function for the file, and say where in the object it failed."""
        try:
            return function(*args)
        except (GPUPickleError, MemoryError):
            raise
        except Exception as error:
            if (
                self.session.names.will_fail
            ):  # most likely over a stub; the list of those matters more
                return stubs.make_stub("failed", "call")()
            raise LoadError(f"{what} failed {self.place()}: {error!r}") from error

    # Opcodes

    def _decode_string(self, data: bytes) -> str | bytes:
        """Decode a Python 2 `str`, which may be text or binary. Latin-1 keeps what is not text."""
        encoding, errors = self.session.options.encoding, self.session.options.errors
        if encoding == "bytes":
            return data
        if errors != "strict":
            return data.decode(encoding or "ascii", errors)
        try:
            text = data.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            return data.decode("latin-1")
        if data.isascii() and text.isascii():
            return text
        if not encoding and not "".join(text.split()).isprintable():
            return data.decode("latin-1")
        self.session.local(_Python2Strings)[id(text)] = text, data
        return text

    def _instantiate(self, cls: Any, args: list[Any]) -> None:
        constructed = args or not isinstance(cls, type) or hasattr(cls, "__getinitargs__")
        self.append(self.call(cls, tuple(args)) if constructed else self.new(cls, (), {}))

    def get_extension(self, code: int) -> None:
        self.append(self.find_class(*copyreg._inverted_registry[code]))  # type: ignore[attr-defined]

    def load_reduce(self) -> None:
        function, args = self.stack[-2:]
        if type(args) is not tuple:
            args = tuple(args)
        self.stack[-2:] = [self.call(function, args)]

    def load_newobj(self) -> None:
        cls, args = self.stack[-2:]
        self.stack[-2:] = [self.new(cls, tuple(args), {})]

    def load_newobj_ex(self) -> None:
        cls, args, kwargs = self.stack[-3:]
        self.stack[-3:] = [self.new(cls, tuple(args), dict(kwargs))]

    def load_build(self) -> None:
        state, obj = self.stack.pop(), self.stack[-1]
        built = self.build(obj, state)
        if built is not obj:
            self.stack[-1] = built
            slot = next((slot for slot in reversed(self.memo) if self.memo[slot] is obj), None)
            if slot is not None:
                self.memo[slot] = built

    def load_append(self) -> None:
        item = self.stack.pop()
        self.extend(self.stack[-1], [item])

    def load_appends(self) -> None:
        items = self.pop_mark()
        self.extend(self.stack[-1], items)

    def load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self.update(self.stack[-1], [key, value])

    def load_setitems(self) -> None:
        items = self.pop_mark()
        self.update(self.stack[-1], items)

    def load_bytearray8(self) -> None:
        (nbytes,) = struct.unpack("<Q", self.read(8))
        self.append(bytearray(self.read(nbytes)))  # read first: the size is the file's word

    def load_frame(self) -> None:
        """Check a frame's size. Frames only let a reader fetch ahead, which the source sees to."""
        self.source.need(int.from_bytes(self.read(8), "little"))

    def load_pop(self) -> None:
        stubs.note_effect(self.stack[-1] if self.stack else None)
        super().load_pop()

    for _name in _OVERRIDDEN:
        dispatch[getattr(pickle, _name.upper())[0]] = locals()[f"load_{_name}"]


class _Python2Strings(dict[int, tuple[str, bytes]]):
    """The strings that were decoded as text, by id, each with its bytes."""


def raw_bytes(session: Session, value: Any) -> Any:
    """The bytes that a Python 2 string was, for those who know it to be binary."""
    if type(value) is not str:
        return value
    decoded = session.local(_Python2Strings).get(id(value))
    return decoded[1] if decoded else value.encode("latin-1")


def _unknown_opcode(loop: OpcodeLoop) -> None:
    raise DamagedFileError(f"the pickle has an unknown opcode {loop.place()}")


def describe(value: Any) -> str:
    if isinstance(value, type):
        return dotted_name(value)
    return str(getattr(value, "__qualname__", f"a {type(value).__name__}"))


def _vital_stub(obj: Any, state: Any) -> StubType | None:
    """The class of a stub among the inner parts of a library's object, such as a frame's index.

    Such an object would only seem whole, and fail at the first look. Its public attributes and
    its named children may well be stubs, and the user's classes are left alone.
    """
    package = package_of(type(obj))
    for step in () if is_stub(obj) else walk(state, _inner_parts):
        if isinstance(step.value, Missing) and package_of(type(step.value)) == package:
            file = file_of(package)
            return type(step.value) if file and installed_by(package, file) else None
    return None


def _inner_parts(step: Step) -> Iterable[tuple[Any, Any]]:
    value = step.value
    if type(value) is dict:
        return [(key, value[key]) for key in value if type(key) is str and key[:1] == "_"]
    return (("", x) for x in value if type(x) not in ATOMS) if type(value) in (list, tuple) else ()
