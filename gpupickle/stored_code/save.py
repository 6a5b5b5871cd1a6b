"""Store by value the functions and classes that the loading program could not import.

cloudpickle takes each apart into a skeleton and a body. Both are kept as opaque bytes in a
`Definition`, so that no bytecode is touched before its Python version has been checked.
The data that the code refers to stays outside those bytes, in the graph, where its arrays get
placement and ties like any others.
"""

import importlib
import io
import operator
import os
import sys
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any, ForwardRef

import cloudpickle

from gpupickle.format.framing import PROTOCOL
from gpupickle.imports import package_of
from gpupickle.objects.attributes import ARE_DEFERRED, annotations_of
from gpupickle.objects.device_fields import with_devices
from gpupickle.objects.recipes import Call, DeviceText, Name
from gpupickle.stored_code.load import ORIGINALS, PYTHON, SELF, TOKENS, Definition, use

_CONTAINERS = {list, dict, set}
_FUNCTION_FIELDS = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict")
_CODE_PACKAGES = {*sys.stdlib_module_names, "cloudpickle", "typing_extensions"}


class _Reference:
    """A definition as the graph has it. Its parts are pickled when they are first asked for."""

    def __init__(self, obj: Any, definitions: "Definitions") -> None:
        self.obj = obj
        self._definitions = definitions
        self._reduced: tuple[Any, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self._reduced = self._reduced or self._definitions.define(self.obj)
        return self._reduced


class Definitions:
    """The code that one save stores."""

    def __init__(self) -> None:
        self.references: dict[int, _Reference] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}  # functions that shared globals still do
        self.named: list[Any] = []  # all that the code is made of and refers to
        self._cloud: Any = None

    def close(self) -> list[Any]:
        """Return what was stored unasked, and break the cycles that would keep its data alive."""
        stored_code = [reference.obj for reference in self.references.values()]
        while self.references:
            vars(self.references.popitem()[1]).clear()
        return [code for code in stored_code if not is_registered(name_of(code)[0])]

    def culprit(self, obj: Any) -> Any:
        """What could not be saved, given the object at which the graph's pickler failed."""
        return self.named[-1] if type(obj) is _Reference else obj

    def reduce(self, obj: Any) -> Any:
        """The reduction of a class or function, or NotImplemented if its name will do."""
        reduced = self._take_apart(obj)
        if reduced is NotImplemented:
            return reduced
        if len(reduced) == 2:  # a type that is built in, but not to be found in `builtins`
            return reduced if reduced[0] is type else Name("types", *reduced[1])
        return Call(use, self.refer(obj))

    def refer(self, obj: Any) -> _Reference:
        return self.references.setdefault(id(obj), _Reference(obj, self))

    def is_by_value(self, obj: Any) -> bool:
        reduced = self._take_apart(obj)
        return reduced is not NotImplemented and len(reduced) > 2

    def define(self, obj: Any) -> tuple[Any, ...]:
        self.named.append(obj)
        make, args, state, _, _, fill = self._take_apart(obj)
        token = None
        if isinstance(obj, type):
            token = _token(obj)
            # Left to track the class itself, cloudpickle would overwrite a live one on loading.
            args = (*args[:-2], None, args[-1])
        skeleton = _CodePickler(obj, self).pickle((make, args))
        body = _CodePickler(obj, self).pickle((fill, state))
        return Definition, (*name_of(obj), PYTHON, token, *skeleton), body

    def _take_apart(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            return (
                *cloudpickle.Pickler.dispatch_table[CodeType](obj),
                None,
                None,
                None,
                operator.is_,
            )
        if _is_unhashable_class(obj):
            return NotImplemented
        if self._cloud is None:
            self._cloud = cloudpickle.Pickler(io.BytesIO(), PROTOCOL)
            self._cloud.globals_ref = self.namespaces
        return _made_portable(obj, self._cloud.reducer_override)


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles code, and lists the data and the other definitions that it refers to."""

    def __init__(self, subject: Any, definitions: Definitions) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, PROTOCOL)
        self.globals_ref = definitions.namespaces
        self._subject = subject
        self._definitions = definitions
        self._outside: list[Any] = []
        self._captured: set[int] = set()  # containers that the graph may hold as well
        self._note_captures(subject)

    def pickle(self, obj: Any) -> tuple[bytes, list[Any]]:
        self.dump(obj)
        return self._buffer.getvalue(), self._outside

    def reducer_override(self, obj: Any) -> Any:
        self._definitions.named.append(obj)
        # cloudpickle refuses a module that has a class of its own, as `torch.backends.cudnn` has.
        cls: Any = type(obj)
        if ModuleType in cls.__mro__[1:] and cls.__reduce__ is object.__reduce__:
            return importlib.import_module, (obj.__name__,)
        if _is_unhashable_class(obj):
            return NotImplemented
        if ARE_DEFERRED and cls is ForwardRef:  # without the namespaces in which it was written
            return ForwardRef, (obj.__forward_arg__,)
        return _made_portable(obj, super().reducer_override)

    def persistent_id(self, obj: Any) -> int | None:
        if obj is self._subject:
            return SELF
        definitions = self._definitions
        if id(obj) in definitions.references and type(obj) is not CodeType:
            obj = definitions.refer(obj)
        elif isinstance(obj, type):
            if not definitions.is_by_value(obj):
                return None
            obj = definitions.refer(obj)
        elif not self._is_data(obj):
            self._note_captures(obj)
            return None
        self._outside.append(obj)
        return len(self._outside) - 1

    def _is_data(self, obj: Any) -> bool:
        cls = type(obj)
        if cls in _CONTAINERS:
            namespaces = self._definitions.namespaces.values()
            return id(obj) in self._captured or any(obj is space for space in namespaces)
        if cls is self._subject or issubclass(cls, ModuleType):
            return False
        return package_of(cls) not in _CODE_PACKAGES

    def _note_captures(self, obj: Any) -> None:
        if type(obj) is FunctionType:
            self._captured.update(id(obj.__globals__.get(name)) for name in obj.__code__.co_names)
            self._captured.update(id(_contents(cell)) for cell in obj.__closure__ or ())


def name_of(code: Any) -> tuple[str, str]:
    """The module and the qualified name of a class, a function or a code object."""
    if type(code) is CodeType:
        return "<code>", code.co_name
    return str(code.__module__), code.__qualname__


def is_registered(module: str) -> bool:
    """Whether a module is to be stored by value, by cloudpickle's ``register_pickle_by_value``."""
    return any(
        f"{module}.".startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value()
    )


def _made_portable(obj: Any, reduce: Callable[[Any], Any]) -> Any:
    """Mark the device fields in cloudpickle's reduction of code, and drop its imports of ours.

    It adds an import of ``gpupickle.files``, for one, to any function that says ``self.files``.
    """
    try:
        reduced = reduce(obj)
    except Exception:  # cloudpickle works out a function's annotations
        if not (ARE_DEFERRED and type(obj) is FunctionType):
            raise
        reduced = reduce(_annotated_copy(obj))
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    state = with_devices(obj, reduced[2], DeviceText)
    if ARE_DEFERRED and isinstance(obj, type) and (annotations := annotations_of(obj)):
        state[0]["__annotations__"] = annotations  # cloudpickle drops a class's
    if modules := state[1].get("_cloudpickle_submodules"):
        modules[:] = [module for module in modules if not module.__name__.startswith("gpupickle.")]
    return *reduced[:2], state, *reduced[3:]


def _annotated_copy(function: FunctionType) -> FunctionType:
    """Copy a function, with annotations that need no more working out."""
    twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in _FUNCTION_FIELDS:
        setattr(twin, f"__{name}__", getattr(function, f"__{name}__"))
    twin.__annotations__ = annotations_of(function)
    return twin


def _is_unhashable_class(obj: Any) -> bool:
    """Whether a metaclass defines `__eq__` alone. Such a class can be saved only by name."""
    return issubclass(type(obj), type) and not isinstance(obj, Hashable)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _token(cls: type) -> str:
    """Give a class a random name, by which the program that saved it knows it again."""
    if cls not in TOKENS:
        TOKENS[cls] = os.urandom(12).hex()
        ORIGINALS[TOKENS[cls]] = cls
    return TOKENS[cls]
