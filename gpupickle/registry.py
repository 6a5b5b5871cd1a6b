"""What backends and users have registered: rules for types, for pickled names and for packages."""

import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpupickle.arrays.library import Library, Registered, normalize
from gpupickle.errors import OptionError
from gpupickle.format.strides import Array
from gpupickle.imports import dotted_name, import_ours, imported, is_importable
from gpupickle.packages import FUSED_PACKAGES, REDIRECTED_PACKAGES

if TYPE_CHECKING:
    from gpupickle.arrays.record import Record

R = TypeVar("R", "TypeRule", "NameRule", "Backend")
F = TypeVar("F")

# The module in `gpupickle.backends` for each top-level package.
_BACKEND_OF = {
    **{name: name for name in ("accelerate", "chainer", "cudf", "gnumpy")},
    **dict.fromkeys(("cloudpickle", "dill"), "cloudpickle"),
    **{name: name for name in ("implicit", "joblib", "sklearn", "skorch", "thinc")},
    "_loss": "sklearn",  # as some releases of scikit-learn named a compiled module
    **{name: name for name in ("peft", "torchvision")},
    **dict.fromkeys(("numba", "umap"), "numba"),
    "triton": "triton",
    "pycuda": "cuda_c",
    **dict.fromkeys(("pandas", "pytz"), "pandas"),
    **dict.fromkeys(("transformers", "kernels"), "transformers"),
    **dict.fromkeys(("numpy", "ml_dtypes"), "numpy"),
    **dict.fromkeys(("torch", "torch_utils"), "torch"),
    **dict.fromkeys(("cupy", "cupyx"), "cupy"),
    **dict.fromkeys(FUSED_PACKAGES, "fused"),
    **dict.fromkeys(("cuml", "_pickle"), "cuml"),  # `cuml.accel` names only `pickle.loads`
    **dict.fromkeys(("catboost", "lightgbm", "xgboost"), "boosters"),
    **dict.fromkeys(("lightning", "pytorch_lightning", "lightning_fabric"), "lightning"),
    **dict.fromkeys(("jax", "jaxlib"), "jax"),
    **dict.fromkeys(("keras", "tf_keras", "tensorflow"), "keras"),
    **dict.fromkeys(("theano", "lasagne", "nolearn", "pygpu"), "theano"),
    **dict.fromkeys(("builtins", "__builtin__", "collections", "copyreg", "functools"), "python"),
    **dict.fromkeys(("pathlib", "_codecs", "_operator"), "python"),
    "gpupickle": "own",
}
# A large backend keeps its rules for types and names apart, since its arrays alone need none.
_RULES_OF = {**_BACKEND_OF, **dict.fromkeys(("torch", "torch_utils"), "torch.rules")}
DEVICE_LIBRARIES = ("torch", "cupy", "jax", "pygpu")  # the packages that have device arrays
BOOSTERS = ("catboost", "lightgbm", "xgboost")  # which have no arrays, and find their own GPUs
# The packages whose objects, where they cannot run, load as their twins in another library.
TWINS_IN = {"cuml": "scikit-learn", "cudf": "pandas"}
# The packages whose classes are data, and those whose models ask for no GPU of their own accord.
DATA_PACKAGES = {"gpupickle", "numpy", "scipy", "pandas", "cupy", "cupyx", "jax", "jaxlib"}
DATA_PACKAGES |= sys.stdlib_module_names
_STOCK_PACKAGES = {"torch", "sklearn", *BOOSTERS, *DATA_PACKAGES}

Path = tuple[Any, ...]  # the keys and indices that lead into a state
State = dict[str, Any]
Change = Callable[[Any, Any], Any]  # (obj, a state) -> a state, or a `ReplaceWith`


class StateHooks(NamedTuple):
    """Wrappers around a class's own `__getstate__` and `__setstate__`, for `PortableNet`."""

    get: Callable[[Any, Callable[[Any], Any]], Any]  # (obj, getstate) -> state
    set: Callable[[Any, Any, Callable[[Any, Any], None]], None]  # (obj, state, setstate)


class Part(NamedTuple):
    """Something in an object that is an array, or may hold some."""

    name: str  # may be dotted, or empty
    value: Any
    not_a_weight: bool = False  # as optimizer state, a cache and a history are not
    replace: Callable[[Any], None] | None = None  # puts another value in its place
    named: bool = False  # its weights are among its holder's parts, so its own rule is not asked


class Accessor(NamedTuple):
    """Reads and writes one kind of array, or of variable that holds an array."""

    get: Callable[[Any], Array]  # a copy of the values
    # One of these two, given values of the right shape:
    assign: Callable[[Any, Array], None] | None = None  # overwrites in place
    remake: Callable[[Any, Array], Any] | None = None  # returns a new array on the same device
    shape: Callable[[Any], Iterable[int]] = operator.attrgetter("shape")
    refusal: Callable[[Any], str | None] = lambda _: None  # why this one cannot be written
    recast: Callable[[Any, Any], None] | None = None  # (array, a `Casting`), in place
    is_optional: bool = False  # whether a checkpoint may lack it


class ReplaceWith(NamedTuple):
    """What a repair returns to put another object in the place of the one being loaded."""

    value: Any


class Upgrade(NamedTuple):
    """What one release of a library changed in some of its classes, and so in their subclasses.

    Many files do not say which release wrote them. Their states get every row, so a row must
    look at the state, and leave alone one that does not need it.
    """

    classes: str  # with spaces between; each is a dotted name or the end of one, as "Tree" is
    release: str  # such as "1.4". If it is empty, `change` is for any version but the one here.
    change: Change | None  # for a state from before that release, when it or a later one is here
    undo: Change | None = None  # for a state from that release on, when an earlier one is here


class Upgrades(NamedTuple):
    """A library's table of upgrades, which `unpickling.upgrades` applies."""

    rows: Sequence[Upgrade]  # in the order in which they are applied, so oldest first
    proven: tuple[str, str]  # the oldest and the newest release that tests cover
    goes_back: bool = False  # whether they also cover a newer file on an older release
    version_in: Callable[[Any], Any] = lambda _: None  # a state -> its writer's version, or None
    distribution: str = ""  # the library's name for pip, if that is not the package's


class PlainSave(NamedTuple):
    """A save as an ordinary pickle, for a `TypeRule.reduce_plainly`."""

    protocol: int
    copies: dict[Any, Any]  # a backend's copies on the host
    arrays: Callable[[], list["Record"]]  # those that are sure to be saved, met yet or not


class Placeholder:
    """What a backend loads in place of a library's object, until the object's state arrives."""

    def finish(self, state: Any) -> Any:
        """Return the real object."""
        raise NotImplementedError


class TypeRule(NamedTuple):
    """How to treat a class and its subclasses.

    A tuple gathers the functions of all of a class's bases, nearest first. For any other field
    the nearest base that has one wins.
    """

    # obj -> a reduce tuple, a `Record`, a recipe, or NotImplemented to leave it to the next.
    reduce: tuple[Callable[[Any], Any], ...] = ()
    # (obj, a copy of its state) -> the state to save.
    edit_state: tuple[Callable[[Any, State], State], ...] = ()
    state_hooks: StateHooks | None = None
    # attributes -> a `DeviceValue` for each path that depends on a device. Serves every route.
    device_fields: tuple[Callable[[State], Mapping[Path, Any]], ...] = ()
    # The same, for an object that depends on a device as a whole: obj -> a `DeviceValue`.
    as_device_value: Callable[[Any], Any] | None = None
    # (obj or its stub, a state from another tool's file) -> a state, or a `ReplaceWith`.
    repair: tuple[Callable[[Any, Any], Any], ...] = ()
    # The same, for any file that is not trusted. It makes a state harmless, or raises.
    check_state: tuple[Callable[[Any, Any], Any], ...] = ()
    # obj -> None. Called when a whole load is done, to fit a live object to this machine.
    after_load: tuple[Callable[[Any], None], ...] = ()
    # obj -> None. Called in a redirect for each part of a model that it is attached to.
    count_as_on_gpu: Callable[[Any], None] | None = None
    # obj -> the names of its methods that are not Python's, for a redirect to wrap.
    compiled_methods: Callable[[Any], Iterable[str]] | None = None
    # obj or its stub -> its parts, named as its users know them.
    parts: Callable[[Any], Iterable[Part]] | None = None
    accessor: Accessor | None = None
    # (model, weights, the mapping that they came from) -> the weights as that model needs them.
    fit: Callable[[Any, dict[str, Array], object], dict[str, Array]] | None = None
    # A wrapper or its stub -> what it wraps.
    inner: Callable[[Any], Any] | None = None
    # What a decorator has made, such as a kernel -> what it was made of.
    decorated: Callable[[Any], Any] | None = None
    # (obj, the save) -> a reduce tuple for an ordinary pickle, in place of `reduce`.
    reduce_plainly: Callable[[Any, PlainSave], Any] | None = None
    copies_on_write: bool = False  # whether its arrays share memory only until they are written
    is_users: bool = False  # whether a user has registered the class


class NameRule(NamedTuple):
    """What a dotted name in a file means."""

    use: Any = NotImplemented  # what it always stands for
    fallback: Any = NotImplemented  # what it stands for where it cannot or may not be imported
    call: Callable[..., Any] | None = None  # for a class: what is done in place of calling it
    # (*args) -> whether an untrusted file may call it so
    check_call: Callable[..., bool] | None = None
    # For the kind of a `DeviceValue`: (on_host, device, extra) -> the value in this load.
    bind: Callable[[Any, str, Any], Any] | None = None


class Backend(NamedTuple):
    """What a backend knows about a top-level package."""

    library: Library | None = None  # makes its arrays
    resolve: Callable[[str, str], Any] | None = None  # (module, qualname) -> it, or NotImplemented
    patch: Callable[[Any], None] | None = None  # (patcher) -> None, for `portable()`
    redirect: Callable[[Any], None] | None = None  # the same, for `redirect()`
    attach: Callable[[], None] | None = None  # called when a model is given a redirect
    stand_in: Callable[[str], Any] | None = None  # (a module's name) -> what a redirect imports
    upgrades: Upgrades | None = None


class Rules(Generic[R]):
    """Records by dotted name. A lookup first imports the backend for the name's package."""

    def __init__(self, empty: R, backends: Mapping[str, str]) -> None:
        self._empty: R = empty
        self._backends = backends
        self._builtin: dict[str, R] = {}
        self.user: dict[type | str, R] = {}

    def add(self, field: str, *names: str) -> Callable[[F], F]:
        """A decorator with which a backend sets one field of the record for each name."""

        def decorate(value: Any) -> Any:
            for name in names:
                rule = self._builtin.get(name, self._empty)
                known: Any = getattr(rule, field)
                change: Any = {field: (*known, value) if type(known) is tuple else value}
                self._builtin[name] = rule._replace(**change)
            return value

        return decorate

    def named(self, name: str) -> R:
        """The backends' record for a name. An empty one if there is none."""
        if backend := self._backends.get(name.partition(".")[0]):
            _import_backend(backend)
        return self._builtin.get(name, self._empty)


_NO_RULE = TypeRule()
TYPE_RULES = Rules(_NO_RULE, _RULES_OF)  # by a class's `__module__` and `__qualname__`
NAME_RULES = Rules(NameRule(), _RULES_OF)
BACKENDS = Rules(Backend(), _BACKEND_OF)


@functools.cache
def _import_backend(name: str) -> None:
    import_ours(f"backends.{name}")


def rule_for(cls: type, *more_bases: str) -> TypeRule:
    """The rules of a class and of its bases, merged. Users' rules come before the backends'."""
    names = [dotted_name(base) for base in cls.__mro__]
    rules = [TYPE_RULES.named(name) for name in (*names, *more_bases)]
    if TYPE_RULES.user:
        users: dict[Any, TypeRule] = {**TYPE_RULES.user, **user_classes()}
        keys = (key for pair in zip(cls.__mro__, names, strict=True) for key in pair)
        rules[:0] = [users[key] for key in keys if key in users]
    rules = [rule for rule in rules if rule is not _NO_RULE]  # most bases have none
    return functools.reduce(_merged, rules) if rules else _NO_RULE


def _merged(near: TypeRule, far: TypeRule) -> TypeRule:
    pairs: Any = zip(near, far, strict=True)
    return TypeRule._make([a + b if type(a) is tuple else a or b for a, b in pairs])


def user_classes() -> dict[type, TypeRule]:
    """The classes that users have registered, as far as their modules have been imported."""
    found = {
        imported(*key.split(".", 1)) if isinstance(key, str) else key: rule
        for key, rule in list(TYPE_RULES.user.items())
    }
    return {cls: rule for cls, rule in found.items() if isinstance(cls, type)}


def has_backend(package: str) -> bool:
    return package in _BACKEND_OF


def has_stand_in(package: str) -> bool:
    """Whether a redirect may give something else in place of a package."""
    return package in REDIRECTED_PACKAGES and BACKENDS.named(package).stand_in is not None


def is_stock(package: str) -> bool:
    return package in _STOCK_PACKAGES


def library_named(name: str) -> Library | None:
    """The library of a package, or of a type from `register_array`."""
    return (BACKENDS.user.get(name) or BACKENDS.named(name)).library


def present_devices(packages: Collection[str] = ()) -> list[str]:
    """The devices, apart from the CPU, that these libraries see, or any that is installed."""
    libraries = filter(
        None, map(library_named, filter(is_importable, packages or DEVICE_LIBRARIES))
    )
    return list(dict.fromkeys(device for library in libraries for device in library.devices()))


def register_reducer(cls: type | str, reducer: Callable[[Any], Any]) -> None:
    """Say how to save instances of `cls`, a class or its dotted name, and of its subclasses.

    `reducer(obj)` returns a tuple, as `__reduce__` does. It applies in `dump`, in a
    `PortableNet` and inside `portable()`, and takes the place of any earlier or built-in one.
    """
    _check(cls, reducer=reducer)
    earlier = TYPE_RULES.user.get(cls, TypeRule(is_users=True))
    TYPE_RULES.user[cls] = earlier._replace(reduce=(reducer,))


def register_replacement(name: str, replacement: Any) -> None:
    """Have every load use `replacement` for the class or function pickled as dotted `name`."""
    if not isinstance(name, str) or "." not in name:
        raise OptionError(f"name must be a dotted name such as 'package.Class', not {name!r}")
    NAME_RULES.user[name] = NameRule(use=replacement)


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
    from gpupickle.arrays.record import Record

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

    accessor = Accessor(
        get=lambda array: np.array(to_host(array)[0]),
        remake=remake,
        shape=lambda array: to_host(array)[0].shape,
    )
    TYPE_RULES.user[cls] = TypeRule(reduce=(reduce,), accessor=accessor, is_users=True)
    BACKENDS.user[name] = Backend(Registered(from_host, present_devices))


def _check(cls: object, **functions: object) -> None:
    if not isinstance(cls, type) and not (isinstance(cls, str) and "." in cls):
        raise OptionError(f"cls must be a class or a dotted name, not {cls!r}")
    for role, function in functions.items():
        if not callable(function):
            raise OptionError(f"{role} must be callable, not {function!r}")
