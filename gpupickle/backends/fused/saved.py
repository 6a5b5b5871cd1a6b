"""Have every pickler write a plain form under the real package's name for it.

A file then works where that package is. pickle looks for a name in ``sys.modules``, where no
stand-in is, so it is given a call that fetches the name.
"""

import copyreg
import importlib
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from gpupickle.imports import dotted_name
from gpupickle.objects.recipes import Name
from gpupickle.patching import wrap_for_good
from gpupickle.registry import TYPE_RULES
from gpupickle.unpickling.names import REPLACED_NAMES


class Named(type):
    """The class of the plain forms' classes. pickle asks how to save only those that have one."""


class Function:
    """A plain form's function, with the real one's name and module."""

    __qualname__: str

    def __init__(self, function: Callable[..., Any], module: str, name: str) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.__module__, self.__name__, self.__qualname__ = module, name, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch(self)

    def __deepcopy__(self, memo: Any) -> "Function":
        return self


def named(value: Any, module: str, name: str) -> Any:
    """Give a class or a function the name of the one that it stands in for."""
    if isinstance(value, Named):
        value.__module__, value.__name__, value.__qualname__ = module, name, name
        REPLACED_NAMES[value] = Name(module, name)
        return value
    return Function(value, module, name) if callable(value) else value


class _Import:
    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._module,)


def _fetch(code: Any) -> tuple[Any, ...]:
    return getattr, (_Import(code.__module__), code.__qualname__)


def _reduce_class(cls: type) -> Any:
    """A user's subclass is saved by its name, as any class is."""
    return _fetch(cls) if cls in REPLACED_NAMES else cls.__qualname__


def _not_by_value(otherwise: Callable[[Any], Any], obj: Any) -> Any:
    """cloudpickle and dill would store a class that they cannot import."""
    if obj is Named:
        return type, (type,)
    return _fetch(obj) if type(obj) is Named and obj in REPLACED_NAMES else otherwise(obj)


@TYPE_RULES.add("reduce", dotted_name(Named), dotted_name(Function))
def reduce_code(code: Any) -> Any:
    is_ours = type(code) is Function or code in REPLACED_NAMES
    return Name(code.__module__, code.__qualname__) if is_ours else NotImplemented


@TYPE_RULES.add("reduce_plainly", dotted_name(Named), dotted_name(Function))
def reduce_code_plainly(code: Any, save: Any) -> Any:
    return NotImplemented


REPLACED_NAMES[Named] = Name("builtins", "type")  # for a user's subclass that is stored
copyreg.pickle(Named, _reduce_class)
wrap_for_good(cloudpickle.cloudpickle, "_class_reduce", _not_by_value)
# dill may not have been imported yet, so it is reached through the base of its pickler.
pickle._Pickler.reducer_override = lambda _, obj: _not_by_value(lambda _: NotImplemented, obj)  # type: ignore[method-assign]
