"""The tables through which users and backends teach gpupickle about types and names."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpupickle.arrays.devices import normalize
from gpupickle.arrays.library import Library, Registered
from gpupickle.arrays.record import Record
from gpupickle.errors import OptionError
from gpupickle.format.strides import Array
from gpupickle.imports import is_importable

T = TypeVar("T")
F = TypeVar("F")

# The top-level package of a name, and the backend that knows about it.
BACKENDS = {
    "numpy": "numpy",
    "ml_dtypes": "numpy",
    "torch": "torch",
    "torch_utils": "torch",
    "skorch": "skorch",
    "cupy": "cupy",
    "cupyx": "cupy",
    "jax": "jax",
    "jaxlib": "jax",
    "keras": "keras",
    "tf_keras": "keras",
    "tensorflow": "keras",
    "theano": "theano",
    "lasagne": "theano",
    "nolearn": "theano",
    "pygpu": "theano",
    "chainer": "chainer",
    "cuml": "cuml",
    "gnumpy": "gnumpy",
    "sklearn": "sklearn",
    "joblib": "joblib",
    "dill": "dill",
    "__builtin__": "python",
    "functools": "python",
    "pathlib": "python",
    "builtins": "python",
    "copyreg": "python",
    "collections": "python",
    "_codecs": "python",
    "_operator": "python",
    "gpupickle": "python",
}

# Keys that mark a state as a package's, whatever the class that holds it is called.
MARKERS = {
    "_parameters": "torch",
    "_all_weights": "torch",
    "param_groups": "torch",
    "cuda_dependent_attributes_": "skorch",
    "__cuda_dependent_attributes__": "skorch",
    "_persistent": "chainer",
    "input_layer": "lasagne",
    "input_layers": "lasagne",
    "train_history_": "nolearn",
    "portable_net": "gpupickle",
}

_activated: set[str] = set()


def activate(name: str) -> None:
    """Import the backend for a dotted name's package, if there is one."""
    backend = BACKENDS.get(name.partition(".")[0])
    if backend is not None and backend not in _activated:
        importlib.import_module(f"gpupickle.backends.{backend}")
        _activated.add(backend)


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class Table(Generic[T]):
    """Values by class or dotted name. A lookup first imports the backend for that package."""

    def __init__(self) -> None:
        self.user: dict[type | str, T] = {}
        self.builtin: dict[str, T] = {}

    def add(self, *names: str) -> Callable[[F], F]:
        """A decorator for backends. A class goes by its `__module__` and `__qualname__`."""

        def decorate(value: Any) -> Any:
            self.builtin.update(dict.fromkeys(names, value))
            return value

        return decorate

    def named(self, name: str, default: Any = None) -> T | None:
        if name in self.user:
            return self.user[name]
        activate(name)
        return self.builtin.get(name, default)

    def user_classes(self) -> dict[type, T]:
        """What users have registered, by class, as far as those have been imported."""
        found = {_imported(key): value for key, value in list(self.user.items())}
        return {cls: value for cls, value in found.items() if cls is not None}

    def users_for(self, cls: type) -> list[T]:
        """What users have registered for a class and its bases, nearest first."""
        if not self.user:
            return []
        users = self.user_classes()
        found = (users.get(base, self.user.get(dotted_name(base))) for base in cls.__mro__)
        return [value for value in found if value is not None]

    def all_for(self, cls: type) -> list[T]:
        """The values for a class and its bases: users' first, and nearest first."""
        found: list[T | None] = [*self.users_for(cls)]
        for base in cls.__mro__:
            name = dotted_name(base)
            activate(name)
            found.append(self.builtin.get(name))
        return [value for value in found if value is not None]

    def for_class(self, cls: type) -> T | None:
        return next(iter(self.all_for(cls)), None)

    def lookup(self) -> Callable[[type], T | None]:
        """`for_class` with a memory, for one walk, during which nothing is registered."""
        return functools.cache(self.for_class)

    def marked(self, state: Any) -> list[T]:
        """The values that were added as "package.key" for the markers among a state's keys."""
        markers = MARKERS.items() if isinstance(state, dict) else ()
        found = [self.named(f"{package}.{key}") for key, package in markers if key in state]
        return [value for value in found if value is not None]


def _imported(key: type | str) -> type | None:
    """The class that a public name such as "torch.nn.Linear" stands for, if it is imported."""
    if isinstance(key, type):
        return key
    package, *path = key.split(".")
    found: object = sys.modules.get(package)
    for name in path:
        found = getattr(found, name, None)
    return found if isinstance(found, type) else None


class StateHooks(NamedTuple):
    """Wrappers around a class's own `__getstate__` and `__setstate__`, for `PortableNet`."""

    get: Callable[[Any, Callable[[Any], Any]], Any]  # (obj, getstate) -> state
    set: Callable[[Any, Any, Callable[[Any, Any], None]], None]  # (obj, state, setstate)


class Part(NamedTuple):
    """Something in an object that is an array, or may hold some."""

    name: str  # may be dotted, or empty
    value: Any
    aside: bool = False  # not a weight: optimizer state, a cache, a history
    replace: Callable[[Any], None] | None = None  # puts another value in its place
    named: bool = False  # its weights are among its holder's parts, so it needs no namer


class Accessor(NamedTuple):
    """Reads and writes one kind of array, or of variable that holds an array."""

    get: Callable[[Any], Array]  # a copy of the values
    # One of these two, given values of the right shape:
    assign: Callable[[Any, Array], None] | None = None  # overwrites in place
    remake: Callable[[Any, Array], Any] | None = None  # returns a new array on the same device
    shape: Callable[[Any], Iterable[int]] = operator.attrgetter("shape")
    refusal: Callable[[Any], str | None] = lambda _: None  # why this one cannot be written


# Saving. A reducer returns a reduce tuple, a form from `records`, or NotImplemented.
REDUCERS: Table[Callable[[Any], Any]] = Table()
# (obj, state) -> state: edits to a copy of the dict that an object's own reduction gives.
STATE_EDITS: Table[Callable[[Any, dict[str, Any]], dict[str, Any]]] = Table()
STATE_HOOKS: Table[StateHooks] = Table()

# Loading. What a pickled name stands for: always, or else only when it is not to be had.
REPLACEMENTS: Table[Any] = Table()
FALLBACKS: Table[Any] = Table()
# What is done in place of calling a class, whose name otherwise still stands for itself.
CALLS: Table[Callable[..., Any]] = Table()
# The replacements that a resolver gives, so that one that is saved again gets its name back.
STANDS_FOR: Table[Any] = Table()
# By top-level package: (module, qualname) -> what the name stands for, or NotImplemented.
RESOLVERS: Table[Callable[[str, str], Any]] = Table()
# For other tools' files, by class or by marker: (obj, state) -> the state to set, or a
# `Become`. `obj` may be a stand-in.
REPAIRS: Table[Callable[[Any, Any], Any]] = Table()
# By name, where a file's code is not trusted: (*args) -> whether it may be called with them.
GUARDS: Table[Callable[..., bool]] = Table()
LIBRARIES: Table[Library] = Table()
# By the kind of a `Bound`: (on_host, device, extra) -> the value for this load.
BINDINGS: Table[Callable[[Any, str, Any], Any]] = Table()

# For `portable()`. By library: (patcher) -> None, to install its hooks.
PATCHES: Table[Callable[[Any], None]] = Table()
# By class: a `Bound` that is to take a loaded object's place, or a dict of them by attribute.
FOLLOWERS: Table[Callable[[Any], Any]] = Table()

# Weights. A namer, by class or by marker, gives an object's parts as its users know them.
NAMERS: Table[Callable[[Any], Iterable[Part]]] = Table()
ACCESSORS: Table[Accessor] = Table()
# (model, weights, the mapping that they came from) -> the weights as that model needs them.
FITTERS: Table[Callable[[Any, dict[str, Array], object], dict[str, Array]]] = Table()
# By class: what a wrapper, live or a stand-in, wraps.
WRAPPERS: Table[Callable[[Any], Any]] = Table()


def replaced_name(code: Any) -> str | None:
    """The name in whose place a load put one of our backends' classes or functions."""
    if not str(code.__module__).startswith("gpupickle.backends."):
        return None
    known = {**REPLACEMENTS.builtin, **STANDS_FOR.builtin}
    return next((name for name, replacement in known.items() if replacement is code), None)


class Become(NamedTuple):
    """A repair's answer that the object is to be replaced, in place of being given a state."""

    value: Any


def register_reducer(cls: type | str, reducer: Callable[[Any], Any]) -> None:
    """Say how to save instances of `cls`, a class or its dotted name, and of its subclasses.

    `reducer(obj)` returns a tuple, as `__reduce__` does. It applies in `dump`, in a
    `PortableNet` and inside `portable()`, and takes the place of any earlier or built-in one.
    """
    _check(cls, reducer=reducer)
    REDUCERS.user[cls] = reducer


def register_replacement(name: str, replacement: Any) -> None:
    """Have every load use `replacement` for the class or function pickled as dotted `name`."""
    if not isinstance(name, str) or "." not in name:
        raise OptionError(f"name must be a dotted name such as 'package.Class', not {name!r}")
    REPLACEMENTS.user[name] = replacement


def register_array(
    cls: type | str,
    to_host: Callable[[Any], tuple[Array, str]],
    from_host: Callable[[Array, str], Any],
) -> None:
    """Give an array type placement, ties, `weights` and the fall back to NumPy.

    `to_host(array)` returns a NumPy array and a device such as ``"cuda:0"``.
    `from_host(ndarray, device)` is its inverse. It is also asked for ``"cpu"``; if it raises
    then, or the type is not registered in the loading program, the NumPy array is used.
    """
    _check(cls, to_host=to_host, from_host=from_host)
    name = cls if isinstance(cls, str) else dotted_name(cls)

    def reduce(array: Any) -> Record:
        host, device = to_host(array)
        if not isinstance(host, np.ndarray) or host.dtype.hasobject or host.dtype.names:
            raise TypeError(f"to_host must return a NumPy array of numbers, not {host!r:.60}")
        return Record.of(host, name, normalize(str(device)), array)

    def remake(array: Any, values: Array) -> Any:
        host, device = to_host(array)
        return from_host(values.astype(host.dtype), device)

    REDUCERS.user[cls] = reduce
    LIBRARIES.user[name] = Registered(from_host, present_devices)
    ACCESSORS.user[cls] = Accessor(
        get=lambda array: np.array(to_host(array)[0]),
        remake=remake,
        shape=lambda array: to_host(array)[0].shape,
    )


def _check(cls: object, **functions: object) -> None:
    if not isinstance(cls, type) and not (isinstance(cls, str) and "." in cls):
        raise OptionError(f"cls must be a class or a dotted name, not {cls!r}")
    for role, function in functions.items():
        if not callable(function):
            raise OptionError(f"{role} must be callable, not {function!r}")


def present_devices() -> list[str]:
    """The devices, apart from the CPU, that any installed library sees."""
    found: dict[str, None] = {}
    for name in ("torch", "cupy", "jax"):
        library = LIBRARIES.named(name)
        if library and is_importable(library.package):
            found.update(dict.fromkeys(library.devices()))
    return list(found)
