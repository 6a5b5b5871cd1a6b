"""Attach a redirection to a model, so that it enters it for each call.

A proxy would not be an instance of the model's class, and hooks would miss most methods. So the
methods of its classes are wrapped in place. A wrapper acts only for an object that is in a table
of attached ones. To the class itself, to any other instance and to a pickler it gives the original.
"""

import copy
import enum
import functools
import importlib
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from gpupickle.arrays.library import ACCELERATORS, kind_of
from gpupickle.imports import LOCK, package_of
from gpupickle.objects.attributes import ATOMS, OPAQUE, attributes_of, vars_of
from gpupickle.objects.gpu_code import CUPY_METHOD, is_installed, signs_in
from gpupickle.objects.settings import LARGEST, PREDICTING, is_model
from gpupickle.objects.stubs import Missing, RuleFinder
from gpupickle.objects.walk import Step, parts_of, walk
from gpupickle.packages import REDIRECTED_PACKAGES
from gpupickle.patching import Wrapped, caller, original_of, wrap_for_good
from gpupickle.redirecting.api import resumed
from gpupickle.redirecting.patcher import is_in_scope
from gpupickle.redirecting.scope import Redirection
from gpupickle.registry import BACKENDS, DATA_PACKAGES, Part, is_stock
from gpupickle.unpickling.need import is_stock_code

_SPECIAL = {
    *("__call__", "__iter__", "__next__", "__enter__", "__exit__", "__matmul__", "__getitem__"),
    *("__copy__", "__deepcopy__", "__sklearn_clone__", "__getstate__"),
}
_MOVES = ("cuda", "to", "type")  # by which a torch module is sent to a device
_METHODS = (FunctionType, classmethod, staticmethod, functools.partialmethod)
_COMPUTED = (property, functools.cached_property)
_IMMUTABLE = 1 << 8  # among a class's flags
_FUNCTIONS = {FunctionType, MethodType, functools.partial}

# By id: the redirection of each attached object. Where there can be no weak reference to an
# object, its class stands for it.
_ATTACHED: dict[int, Redirection] = {}
_WRAPPED: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()  # by id


class Compiler:
    """A library's compiler of Python functions, which is to see the model and not its wrappers."""

    is_tracing: Callable[[], bool] = bool
    untraced: Callable[[Any], Any]


def attach(redirection: Redirection, root: Any, apart_from: Iterable[Any] = ()) -> Any:
    """Return `root`, with it and all that it holds now entering `redirection` when called."""
    redirection.serve_model()
    _follow_copies()
    for package in sys.modules.keys() & REDIRECTED_PACKAGES:
        (BACKENDS.named(package).attach or int)()
    top, rule_of = [root], RuleFinder()
    seen = {id(each): each for each in apart_from}
    inside: set[int] = set()  # the ids of the models and of their parts
    done: set[tuple[int, bool]] = set()
    # The patches go in first, since one of them may be for a method that is about to be wrapped.
    with redirection.resume(), LOCK:
        for step in walk(top, _parts, seen=seen, again=_is_function):
            obj, is_part = step.value, step.holder and id(step.holder.value) in inside
            if _is_function(obj):
                if step.part.replace and _asks(obj, redirection.is_asked_for and not is_part):
                    step.part.replace(_Function(obj, redirection))
            elif _has_code(type(obj)):
                inside.add(id(obj))
                _enrol(obj, redirection)
                if (key := (id(type(obj)), not is_part)) not in done:
                    done.add(key)
                    _wrap_methods(type(obj), is_outermost=not is_part)
                if compiled := rule_of(obj).compiled_methods:
                    vars(obj).update(
                        {n: _Function(getattr(obj, n), redirection) for n in compiled(obj)}
                    )
            elif is_part:
                inside.add(id(obj))
    return top[0]


def like(model: Any, function: Any) -> Any:
    """Have a function that was made of a model, or of its method, enter the same redirection."""
    own = getattr(model, "__func__", model)
    owner = model.__self__ if type(model) is MethodType else model
    redirection = own._redirection if type(own) is _Function else _redirection_of(owner)
    return _Function(function, redirection) if redirection else function


def _parts(step: Step) -> Iterable[Part]:
    obj, cls = step.value, type(step.value)
    if issubclass(cls, (*OPAQUE, Wrapped)) or cls.__module__ == "logging":
        return ()
    if issubclass(cls, dict | list | tuple | set | frozenset | deque):
        items = dict.values(obj) if issubclass(cls, dict) else obj
        is_data = len(items) > LARGEST and type(next(iter(items))) in ATOMS
        return () if is_data else list(parts_of(obj, step.part.replace if step.holder else None))
    return [
        Part(name, value, replace=functools.partial(object.__setattr__, obj, name))
        for name, value in attributes_of(obj).items()
        if type(value) not in ATOMS
    ]


def _is_function(value: Any) -> bool:
    return type(value) in _FUNCTIONS or type(value) is _Function


def _asks(function: Any, is_asked_for: bool) -> bool:
    """Whether a function that is held as a value is to be wrapped, and so be another object."""
    function = original_of(function)
    if type(function) is functools.partial or is_asked_for:
        return is_asked_for or bool(signs_in(function) - {CUPY_METHOD})
    if is_stock_code(function):
        return False
    return type(function) is MethodType or bool(signs_in(function) - {CUPY_METHOD})


def _has_code(cls: Any) -> bool:
    """Whether a class has methods that may ask for a GPU, and is not of arrays or plain data."""
    if issubclass(cls, (*OPAQUE, enum.Enum, Missing)) or hasattr(cls, "__array__"):
        return False
    return any(
        _is_method(value) and (name == "__call__" or not name.startswith("_"))
        for base in cls.__mro__
        if package_of(base) not in DATA_PACKAGES
        for name, value in vars(base).items()
    )


def _enrol(obj: Any, redirection: Redirection) -> None:
    obj = obj if type(obj).__weakrefoffset__ else type(obj)
    if id(obj) not in _ATTACHED:
        weakref.finalize(obj, _ATTACHED.pop, id(obj), None).atexit = False
    _ATTACHED[id(obj)] = redirection


def _redirection_of(obj: Any) -> Redirection | None:
    return _ATTACHED.get(id(obj)) or _ATTACHED.get(id(type(obj)))


# Classes


def _wrap_methods(cls: type, *, is_outermost: bool) -> None:
    """Wrap what outside code may call. The parts of a model are covered by its calls anyway."""
    is_own = not is_stock(package_of(cls)) and (is_model(cls) or not is_installed(cls))
    for base in cls.__mro__:
        package = package_of(base)
        if package == "torch":  # whose layers are in every other model too
            _wrap(base, (*_MOVES, "forward", "__deepcopy__") if is_outermost else _MOVES)
        elif package not in DATA_PACKAGES and (is_own or is_outermost):
            _wrap(base, _callable_names(base))
            if not is_installed(base):
                _WRAPPED[id(base)] = base
                _follow_cloudpickle()


def _callable_names(cls: type) -> list[str]:
    hidden = "_" if is_installed(cls) else "__"
    return [name for name in vars(cls) if name in _SPECIAL or not name.startswith(hidden)]


def _wrap(cls: type, names: Iterable[str]) -> None:
    for name in names:
        value = vars(cls).get(name)
        if _is_method(value) and not isinstance(value, Wrapped):
            kind = _Property if isinstance(value, property) else _Method
            if cls.__flags__ & _IMMUTABLE == 0:
                type.__setattr__(cls, name, kind(value, name))


def _is_method(value: Any) -> bool:
    """Whether a class's attribute runs code. A decorator may have made a method into an object."""
    kind = type(value)
    if issubclass(kind, (*_METHODS, *_COMPUTED, _Method, type(_follow_copies))):
        return True
    binds_in_python = type(getattr(kind, "__get__", None)) is FunctionType
    is_stock_method = package_of(kind) == "sklearn" and "fn" in vars_of(value)  # `available_if`
    return binds_in_python and not hasattr(kind, "__set__") and (callable(value) or is_stock_method)


class _Method(Wrapped):
    """Is in a class in the place of a method, or of a value that is computed once."""

    def __init__(self, original: Any, name: str) -> None:
        self.__wrapped__, self.__doc__ = original, original.__doc__
        self._bind = original.__get__
        self._is_computed = isinstance(original, _COMPUTED)
        self._is_called_at_once = self._is_computed or name in ("forward", "__call__")
        self._moves = name in _MOVES

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        redirection = _ATTACHED.get(id(obj)) or _ATTACHED.get(id(type(obj)))
        # Most methods are wrapped even from inside, since they may be kept or handed on.
        if redirection is None or (
            is_in_scope()
            if Compiler.is_tracing()
            else self._is_called_at_once and redirection.is_current()
        ):
            return self._bind(obj, cls)
        if self._is_computed:
            return _call(redirection, self._bind, (obj, cls), {})
        bound = self._bind(obj, cls)
        if type(bound) is not MethodType:
            return _Function(bound, redirection)
        gives_way = self._moves and not (redirection.is_asked_for or redirection.placement.is_auto)
        kind = _Move if gives_way else _Function
        return MethodType(kind(bound.__func__, redirection), bound.__self__)


LOOKUP = _Method.__get__.__code__


class _Property(_Method):
    def __set__(self, obj: Any, value: Any) -> None:
        if redirection := _redirection_of(obj):
            _call(redirection, self.__wrapped__.__set__, (obj, value), {})
        else:
            self.__wrapped__.__set__(obj, value)

    def __delete__(self, obj: Any) -> None:
        self.__wrapped__.__delete__(obj)


# Calls


class _Function(Wrapped):
    """A function that enters a redirection, and otherwise passes for the function itself."""

    __slots__ = ("__weakref__", "_redirection")  # so that its `__dict__` is the function's
    _redirection: Redirection

    def __init__(self, function: Callable[..., Any], redirection: Redirection) -> None:
        object.__setattr__(self, "__wrapped__", original_of(function))
        object.__setattr__(self, "_redirection", redirection)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._redirection, self.__wrapped__, args, kwargs)

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        binds = obj is not None and type(self.__wrapped__) is FunctionType
        return MethodType(self, obj) if binds else self

    __doc__ = property(lambda self: self.__wrapped__.__doc__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`inspect` takes only a function. cloudpickle would store one that it cannot find."""
        return type(self) if caller().startswith("cloudpickle") else type(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == original_of(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __copy__(self) -> "_Function":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Function":
        return _Function(copy.deepcopy(self.__wrapped__, memo), self._redirection)


class _Move(_Function):
    """Sends a model to a GPU even if it was loaded for another device, as ``device="cpu"`` does."""

    __slots__ = ()

    def __call__(self, /, model: Any, *args: Any, **kwargs: Any) -> Any:
        redirection, device = self._redirection, kwargs.get("device", args[0] if args else None)
        device = getattr(device, "device", device)  # that of a tensor
        is_gpu = type(device) is int or kind_of(str(device)) in ACCELERATORS
        if (is_gpu or self.__name__ == "cuda") and not redirection.is_current():
            attach(redirection := Redirection("auto", is_asked_for=False), model)
        return _call(redirection, self.__wrapped__, (model, *args), kwargs)


def _call(redirection: Redirection, function: Any, args: Any, kwargs: Any) -> Any:
    """Call a model's function. Whatever that gives to outside code is attached too."""
    if Compiler.is_tracing():
        if is_in_scope():
            return function(*args, **kwargs)
        return Compiler.untraced(_call)(redirection, function, args, kwargs)
    if redirection.is_current():
        return resumed(function(*args, **kwargs), redirection.resume)
    scope = redirection.scope()  # which is quicker than a `with` statement
    try:
        scope.open()
        result = function(*args, **kwargs)
        scope.close()
    except BaseException:
        scope.close()
        raise
    if args and id(args[0]) in _ATTACHED and getattr(function, "__name__", "") not in PREDICTING:
        _attach_new_parts(args[0], redirection)
    return _hand_out(result, redirection)


def _attach_new_parts(model: Any, redirection: Redirection) -> None:
    """Attach those that a call such as `fit` may have made."""
    attributes = vars_of(model)
    modules = attributes.get("_modules")
    for part in (*attributes.values(), *(modules.values() if isinstance(modules, dict) else ())):
        if _is_model(part) and not _redirection_of(part):
            attach(redirection, part)


def _hand_out(value: Any, redirection: Redirection) -> Any:
    cls = type(value)
    if cls in _FUNCTIONS:
        return value if is_stock_code(value) else _Function(value, redirection)
    if cls is tuple and len(value) <= LARGEST and any(map(callable, value)):
        return tuple(_hand_out(each, redirection) for each in value)
    if not _redirection_of(value) and _is_model(value):
        return attach(redirection, value)
    return resumed(value, redirection.resume)


def _is_model(obj: Any) -> bool:
    cls: Any = type(obj)
    return type(cls).__hash__ is not None and _is_of_models(cls)


@functools.lru_cache(maxsize=256)
def _is_of_models(cls: Any) -> bool:
    return (is_model(cls) or hasattr(cls, "fit")) and _has_code(cls)


# Copies


@functools.cache
def _follow_copies() -> None:
    wrap_for_good(copy, "_reconstruct", _reconstruct)


def _reconstruct(original: Callable[..., Any], obj: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do the step by which `copy` makes the twin of any object that has no method for it."""
    if (redirection := _redirection_of(obj)) is None:
        return original(obj, *args, **kwargs)
    with redirection.resume():
        twin = original(obj, *args, **kwargs)
    if type(twin) is type(obj):
        _enrol(twin, redirection)
    return twin


@functools.cache
def _follow_cloudpickle() -> None:
    wrap_for_good(importlib.import_module("cloudpickle.cloudpickle"), "_class_setstate", _refill)


def _refill(original: Callable[..., Any], cls: type, state: Any) -> Any:
    """cloudpickle sets each method anew when it loads a class that the program already has."""
    try:
        return original(cls, state)
    finally:
        if id(cls) in _WRAPPED:
            _wrap(cls, _callable_names(cls))
