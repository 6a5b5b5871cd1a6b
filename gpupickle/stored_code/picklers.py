"""Pickle the skeleton, the body or the value of one definition."""

import functools
import io
import os
import pickle
import threading
import typing
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, MethodType, UnionType
from typing import TYPE_CHECKING, Any, ForwardRef, TypeVar

from gpupickle.arrays.record import Record
from gpupickle.format.framing import PROTOCOL
from gpupickle.imports import imported
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.code import ARE_DEFERRED
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.stubs import StubType
from gpupickle.stored_code import makers
from gpupickle.stored_code.absent import is_absent, left_behind
from gpupickle.stored_code.functions import wrapping
from gpupickle.stored_code.load import SELF
from gpupickle.stored_code.own import SCRIPT, is_code, is_own_module, name_of_builtin, travels
from gpupickle.stored_code.uses import is_module
from gpupickle.stored_code.values import Look
from gpupickle.unpickling.names import REPLACED_NAMES

if TYPE_CHECKING:
    from gpupickle.stored_code.writer import Writer

_MAKERS = {id(maker): name for name, maker in makers.MAKERS.items()}
# What a module makes when it is imported, and no pickler can save.
_MADE_ANEW = {type(getattr(threading, name)()): name for name in ("Lock", "RLock", "local")}


class Reference:
    """A definition as the graph has it. Its parts are pickled when they are first asked for."""

    def __init__(self, define: Callable[[], tuple[Any, ...]]) -> None:
        self._define = define
        self._reduced: tuple[Any, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self._reduced = self._reduced or self._define()
        return self._reduced


_FOR_THE_GRAPH = {Reference, Record, DeviceValue, DeviceText}


class CodePickler(pickle.Pickler):
    """Pickles code, and lists the data and the other definitions that it refers to.

    The methods of the `subject`, and the functions within those, are written in place.
    """

    def __init__(self, writer: "Writer", subject: Any = None) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, PROTOCOL)
        self._writer, self._subject = writer, subject
        self._outside: list[Any] = []

    def pickle(self, obj: Any) -> tuple[bytes, tuple[Any, ...]]:
        self.dump(obj)
        self.clear_memo()
        # A list would be found half filled by a definition that is met again within itself.
        return self._buffer.getvalue(), tuple(self._outside)

    def persistent_id(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in ATOMS:
            return None
        if cls in _FOR_THE_GRAPH or id(obj) in self._writer.outside:
            return self._left_outside(obj)
        if obj is self._subject:
            return SELF
        if id(obj) in _MAKERS:
            return _MAKERS[id(obj)]
        if cls is Name:
            return obj.module, obj.qualname
        if cls in (tuple, dict, list, Call):
            return None
        return self._id_of_code(obj) if is_code(obj) else self._name_in_place_of(obj)

    def _left_outside(self, obj: Any) -> int:
        self._outside.append(obj)
        return len(self._outside) - 1

    def _id_of_code(self, code: Any) -> int | None:
        writer = self._writer
        if not writer.is_by_value(code):
            writer.note_name(code)
            return None
        is_inner = type(code) is FunctionType and "." in code.__qualname__
        if is_inner and self._subject is not None and id(code) not in writer.references:
            return None
        return self._left_outside(writer.refer(code))

    def _name_in_place_of(self, obj: Any) -> tuple[str, str] | None:
        """The name for a stub, a backend's replacement, or a type that pickle cannot find."""
        if type(obj) is StubType:
            name = obj.__saved_as__
        elif issubclass(type(obj), type | FunctionType) and issubclass(type(obj), Hashable):
            name = name_of_builtin(obj) or REPLACED_NAMES.get(obj)
        else:
            name = obj._origin and Name(*obj._origin) if is_absent(obj) else None
        return (name.module, name.qualname) if type(name) is Name and name.qualname else None

    def reducer_override(self, obj: Any) -> Any:
        cls, writer = type(obj), self._writer
        if cls is Call:
            return obj.reduced
        if issubclass(cls, type) or (is_code(obj) and not writer.is_by_value(obj)):
            return NotImplemented
        if is_absent(obj):
            return (makers.import_module, obj._origin[:1]) if obj._origin else NotImplemented
        if is_code(obj) or wrapping(obj):
            make, args, state, fill = writer.take_function_apart(obj)
            return (make, args, state, None, None, fill) if fill else (make, args)
        if is_module(obj):
            return writer.whole_module(obj)
        if cls is CodeType:
            return makers.itself, (writer.refer(obj),)
        reduced = _for_any_python(obj) or writer.reducer.for_pickler(obj)
        if reduced is NotImplemented or type(reduced) is str:
            writer.named.append(obj)
            return reduced
        return reduced if type(reduced) is tuple else (makers.itself, (reduced,))


def _for_any_python(obj: Any) -> tuple[Any, ...] | None:
    """A reduction for those of Python's own objects whose pickles would not serve."""
    cls = type(obj)
    if cls is TypeVar and not _is_a_librarys(obj):
        options = obj.__constraints__, obj.__bound__, obj.__covariant__, obj.__contravariant__
        return makers.make_type_variable, (obj.__name__, *options)
    if cls is MethodType and travels(obj.__func__):  # its class may be empty as yet
        return Name("types", "MethodType"), (obj.__func__, obj.__self__)
    if cls is functools.partialmethod:
        return functools.partial(functools.partialmethod, obj.func, *obj.args, **obj.keywords), ()
    if ARE_DEFERRED and cls is ForwardRef:  # without the namespaces in which it was written
        return ForwardRef, (obj.__forward_arg__,)
    if cls is UnionType and cls is typing.Union:  # type: ignore[comparison-overlap]
        return makers.make_union, obj.__args__
    return None


def _is_a_librarys(variable: Any) -> bool:
    module = str(variable.__module__)
    is_there = imported(module, variable.__name__) is variable
    return is_there and module != SCRIPT and not is_own_module(module)


class ValuePickler(CodePickler):
    """Pickles the value of a variable, without the secrets that a look has found in it.

    With `shares`, a part stays one object with what the object and other variables hold. With
    `remakes`, a lock is replaced by a new one.
    """

    def __init__(
        self, writer: "Writer", name: str, look: Look, shares: bool = False, remakes: bool = False
    ) -> None:
        super().__init__(writer)
        self._name, self._look, self._shares, self._remakes = name, look, shares, remakes

    def persistent_id(self, obj: Any) -> Any:
        cls, look, values = type(obj), self._look, self._writer.values
        if cls in ATOMS:
            is_secret = look.secrets and cls in (str, bytes) and obj in look.secrets
            return left_behind(look.secrets[obj], keep=self._name) if is_secret else None
        if obj is os.environ or obj is getattr(os, "environb", os.environ):
            return "os", "environ" if obj is os.environ else "environb"
        if id(obj) in look.environments:
            return left_behind(self._name, "is a copy of the environment")
        if (found := super().persistent_id(obj)) is not None or cls in (tuple, Call):
            return found
        if is_code(obj) or issubclass(cls, type) or is_module(obj):
            return None
        if self._shares and values.is_held(obj):
            return self._left_outside(obj)
        may_be_shared = cls is TypeVar or (self._shares and not look.secrets)
        return self._left_outside(part) if may_be_shared and (part := values.part(obj)) else None

    def reducer_override(self, obj: Any) -> Any:
        if self._remakes and type(obj) in _MADE_ANEW:
            return Name("threading", _MADE_ANEW[type(obj)]), ()
        return super().reducer_override(obj)
