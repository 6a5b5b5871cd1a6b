"""Take a function or a wrapper of one apart, and put it together again on any Python."""

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, cast

from gpupickle.errors import MissingCodeError
from gpupickle.stored_code.absent import builtins_of, is_absent, require
from gpupickle.stored_code.load import PYTHON
from gpupickle.stored_code.own import CACHED
from gpupickle.stored_code.source import FunctionSource, compiled

_DISPATCHING = cast(FunctionType, functools.singledispatch(id)).__code__
_PROPERTY = "fget", "fset", "fdel"


def cells_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables that a function has from those around it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents


def defaults_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The defaults of its positional parameters."""
    defaults, code = function.__defaults__ or (), function.__code__
    names = ("",) * len(defaults) + code.co_varnames[: code.co_argcount]
    return zip(names[len(names) - len(defaults) :], defaults, strict=True)


def wrapping(obj: Any) -> tuple[str, list[Any], Any] | None:
    """For one of Python's own wrappers: its kind, the functions inside it, and its options."""
    cls = type(obj)
    if cls is FunctionType:
        if obj.__code__ is not _DISPATCHING:
            return None
        return "singledispatch", list(obj.registry.values()), list(obj.registry)
    if cls is staticmethod or cls is classmethod:
        return cls.__name__, [obj.__func__], None
    if cls is property:
        return "property", [getattr(obj, name) for name in _PROPERTY], None
    if cls is functools.cached_property:
        return "cached_property", [obj.func], obj.attrname
    if cls is functools.singledispatchmethod:
        registry = obj.dispatcher.registry
        return "singledispatchmethod", list(registry.values()), list(registry)
    if cls is CACHED:
        return "lru_cache", [obj.__wrapped__], obj.cache_parameters()
    return None


def make_wrapper(kind: str, functions: list[Any], options: Any) -> Any:
    return _WRAPPERS[kind](functions, options)


def _cached_property(functions: list[Any], name: str) -> Any:
    made = functools.cached_property(*functions)
    made.attrname = name
    return made


def _dispatcher(make: Callable[[Any], Any], functions: list[Any], classes: list[Any]) -> Any:
    made = make(functions[0])  # which is for `object`
    for cls, function in zip(classes[1:], functions[1:], strict=True):
        if not is_absent(cls):
            made.register(cls, function)
    return made


_WRAPPERS: dict[str, Callable[[list[Any], Any], Any]] = {
    "staticmethod": lambda functions, _: staticmethod(*functions),
    "classmethod": lambda functions, _: classmethod(*functions),
    "property": lambda functions, _: property(*functions),
    "cached_property": _cached_property,
    "lru_cache": lambda functions, options: functools.lru_cache(**options)(*functions),
    "singledispatch": functools.partial(_dispatcher, functools.singledispatch),
    "singledispatchmethod": functools.partial(_dispatcher, functools.singledispatchmethod),
}


def make_function(name: str, code: Any, namespace: dict[str, Any], is_needed: bool) -> Any:
    """A function with nothing in its cells. `code` is its source, or a Python and its bytecode.

    If it cannot run here, that is an error now if predicting needs it, and else when it is called.
    """
    builtins_of(namespace)
    try:
        made = _unpickled(name, *code) if len(code) == 2 else compiled(FunctionSource(*code), name)
    except SyntaxError as error:
        if is_needed:
            raise MissingCodeError(error.msg) from None
        return _failing(error.msg)
    return FunctionType(made, namespace, closure=tuple(CellType() for _ in made.co_freevars))


def _unpickled(name: str, python: str, data: bytes) -> Any:
    if python != PYTHON:
        raise SyntaxError(f"{name} is stored as bytecode of {python}, which {PYTHON} cannot run")
    return pickle.loads(data)


def _failing(message: str) -> Any:
    def fail(*args: Any, **kwargs: Any) -> Any:
        raise MissingCodeError(message)

    return fail


def fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    """Its globals are bound by now: `bind` was called for each as the state was read."""
    fields, cells, attributes, _, is_needed = state
    require(*cells.values() if is_needed else ())
    if function.__globals__ is globals():  # it only fails
        return
    for name, value in fields.items():
        setattr(function, name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in cells:
            cell.cell_contents = cells[name]
    vars(function).update(attributes)
    if sys.version_info >= (3, 11):
        function.__code__ = function.__code__.replace(co_qualname=function.__qualname__)


def bind(namespace: dict[str, Any], name: str, value: Any, size: Any, is_needed: bool) -> None:
    """Give stored code a global. `size` is for `inspect`."""
    if is_needed:
        require(value)
    if not is_absent(value):
        namespace[name] = value
    else:
        builtins_of(namespace).absent[name] = value
        builtins_of(namespace).pop(name, None)


def bind_import(namespace: dict[str, Any], name: str, module: Any) -> None:
    """Say what an import statement inside stored code is to give."""
    if not is_absent(module):
        builtins_of(namespace).modules[name] = module


def make_hints(hints: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    """Annotations, with its text in the place of each that cannot be made here."""
    return {name: text if is_absent(hint) else hint for name, (hint, text) in hints.items()}
