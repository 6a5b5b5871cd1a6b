"""Make a model enter a redirection for each call.

A proxy would not be an instance of the model's class, and hooks would miss most methods. So
the model's class is changed to a subclass that passes for it, and that no pickler ever sees.
"""

import contextlib
import copy
import enum
import functools
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from gpupickle.imports import dotted_name, package_of
from gpupickle.objects.attributes import OPAQUE, attributes_of
from gpupickle.objects.stubs import Missing
from gpupickle.objects.walk import Step, walk
from gpupickle.redirecting.api import count_as_on_gpu, redirected
from gpupickle.redirecting.scope import Redirection
from gpupickle.redirecting.subclasses import (
    disguised_subclass,
    is_disguised,
    original_of,
    set_class,
)

# Python looks these up on the class, where `__getattribute__` has no say.
_OPERATORS = ("__call__", "__iter__", "__next__", "__enter__", "__exit__", "__matmul__")
_GIVE_MODELS = ("__getitem__", "__copy__", "__deepcopy__", "__sklearn_clone__")
_DATA_PACKAGES = {"gpupickle", "numpy", "scipy", "pandas", "cupy", "cupyx", "jax"}
_DATA_PACKAGES |= sys.stdlib_module_names
_METHODS = (
    FunctionType,
    classmethod,
    staticmethod,
    functools.partialmethod,
    type(functools.cache(len)),
)
_LOOKED_AT = 200  # objects in an attribute that is read, which may be a whole vocabulary

_reconstruct: Callable[..., Any] = copy._reconstruct  # type: ignore[attr-defined]


@contextlib.contextmanager
def loading_redirected(device: Any) -> Iterator[Callable[[Any], Any]]:
    """The scope in which to load, and the function through which to pass what was loaded."""
    redirection = Redirection(device)
    with redirection.resume():
        yield functools.partial(attach, redirection)


def attach(redirection: Redirection, obj: Any) -> Any:
    """Return `obj`, with it or the models that it holds now entering `redirection` when called."""
    redirection.covers_threads = True
    count_as_on_gpu(obj, redirection)
    if isinstance(obj, FunctionType | MethodType | functools.partial):
        return _Function(obj, redirection)
    _Attacher(redirection).add(_outermost(obj))
    return obj


def _outermost(root: Any) -> Iterator[Any]:
    """`root` and what it holds, without looking into models, whose calls cover their parts."""

    def children(step: Step) -> Iterable[tuple[Any, Any]]:
        obj = step.value
        if isinstance(obj, dict):
            return dict.items(obj)
        if isinstance(obj, list | tuple | set | frozenset | deque):
            return enumerate(obj)
        return () if isinstance(obj, OPAQUE) or _is_model(obj) else attributes_of(obj).items()

    return (step.value for step in walk(root, children))


def _is_model(obj: Any) -> bool:
    """Whether an object has Python code of its own to run, and is not an array or plain data."""
    cls: type = type(obj)
    names = _public_code(cls)
    return names is not None and (
        bool(names) or any(map(_is_function, attributes_of(obj).values()))
    )


@functools.lru_cache(maxsize=1024)
def _public_code(cls: type) -> list[str] | None:
    """The names of a class's public methods, or None if it is a class of data."""
    bases = [base for base in cls.__mro__ if package_of(base) not in _DATA_PACKAGES]
    if not bases or issubclass(cls, (*OPAQUE, enum.Enum, Missing)) or hasattr(cls, "__array__"):
        return None
    return [
        name
        for base in bases
        for name, value in vars(base).items()
        if _is_method(value) and (name == "__call__" or not name.startswith("_"))
    ]


def _is_method(value: Any) -> bool:
    """Whether a class's attribute is a method, which a decorator may have made into an object."""
    binds_in_python = type(getattr(type(value), "__get__", None)) is FunctionType
    return isinstance(value, _METHODS) or (binds_in_python and callable(value))


def _is_stock_layer(obj: Any) -> bool:
    """Torch's own layers ask for no GPU, and much code tells them apart by their exact type."""
    return dotted_name(type(obj)).startswith("torch.nn.") and not attributes_of(obj).get("_modules")


class _Attacher:
    """Makes the subclasses that enter one redirection, and does the work of their methods."""

    def __init__(self, redirection: Redirection) -> None:
        self._redirection = redirection
        self._entering = functools.cache(lambda method: _Function(method, redirection))
        self._subclass: Callable[[type], type] = functools.cache(self._make_subclass)

    def add(self, objects: Iterable[Any]) -> None:
        for obj in objects:
            if not is_disguised(type(obj)) and _is_model(obj):
                with contextlib.suppress(TypeError):  # the class is compiled, or final
                    set_class(obj, self._subclass(type(obj)))

    def _make_subclass(self, cls: type) -> type:
        members: dict[str, Any] = {
            "__class__": property(lambda _: cls, self._change_class),
            "__getattribute__": lambda model, name: self._attribute(cls, model, name),
            "__reduce_ex__": _reduce,
            "__copy__": lambda model: self._copy(model, None),
            "__deepcopy__": lambda model, memo: self._copy(model, memo),
        }
        for name in (*_OPERATORS, *_GIVE_MODELS):
            if method := _defined(cls, name):
                members[name] = self._special(name, method)
        return disguised_subclass(cls, members)

    def _special(self, name: str, method: Any) -> Any:
        if type(method) is not FunctionType:
            return method
        call = redirected(method, self._redirection.resume)
        if name in _OPERATORS:
            return call
        return functools.wraps(method)(lambda *args: self._hand_out(call(*args)))

    def _change_class(self, model: Any, cls: type) -> None:
        set_class(model, cls)
        self.add([model])

    def _copy(self, model: Any, memo: dict[int, Any] | None) -> Any:
        with self._redirection.resume():
            twin = _reconstruct(model, memo, *_reduce(model, 4))
        self.add([twin])
        return twin

    def _attribute(self, cls: Any, model: Any, name: str) -> Any:
        if name.startswith("__"):
            return cls.__getattribute__(model, name)
        if self._redirection.is_current():
            value = cls.__getattribute__(model, name)
        else:
            value = self._attribute_from_outside(cls, model, name)
        # Even from inside, since a method may be handed to another thread.
        if type(value) is not MethodType or type(function := value.__func__) is _Function:
            return value
        if type(function) is FunctionType:
            return MethodType(self._entering(function), value.__self__)
        return MethodType(_Function(function, self._redirection), value.__self__)  # a decorator's

    def _attribute_from_outside(self, cls: Any, model: Any, name: str) -> Any:
        runs_code = isinstance(_defined(cls, name), property | functools.cached_property)
        try:
            with self._redirection.resume() if runs_code else contextlib.nullcontext():
                value = cls.__getattribute__(model, name)
        except AttributeError:
            if not _defined(cls, "__getattr__"):
                raise
            value = cls.__getattr__(model, name)  # by which torch gives submodules
        if type(value) is MethodType or name.startswith("_"):
            return value
        return _Function(value, self._redirection) if _is_function(value) else self._hand_out(value)

    def _hand_out(self, part: Any) -> Any:
        """Attach to a part of a model as it reaches outside code, which may call it directly."""
        if not self._redirection.is_current():
            found = itertools.islice(_outermost(part), _LOOKED_AT)
            self.add(obj for obj in found if not _is_stock_layer(obj))
        return part


def _defined(cls: type, name: str) -> Any:
    """What a class defines for its instances, and never what its metaclass does."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _reduce(model: Any, protocol: Any) -> Any:
    """The model's own reduction, with its own class in place of the subclass."""
    reduced = model.__class__.__reduce_ex__(model, protocol)
    if isinstance(reduced, str):
        return reduced
    return original_of(reduced[0]), tuple(map(original_of, reduced[1])), *reduced[2:]


def _is_function(value: Any) -> bool:
    compiled = type(value).__name__ in ("ScriptMethod", "ScriptFunction")
    return compiled or isinstance(value, FunctionType | functools.partial)


class _Function:
    """A function that enters a redirection, and otherwise passes for the function itself."""

    def __init__(self, function: Callable[..., Any], redirection: Redirection) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.__redirection = redirection
        self.__call = redirected(function, redirection.resume)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is _Function else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Function":
        return _Function(copy.deepcopy(self.__wrapped__, memo), self.__redirection)
