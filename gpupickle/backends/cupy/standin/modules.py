"""The stand-ins for CuPy's modules: a table of what differs, and NumPy or SciPy for the rest."""

import contextlib
import copy
import functools
import importlib
import inspect
import operator
import pkgutil
import re
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from gpupickle.backends.cupy.standin import arrays, devices
from gpupickle.errors import DeviceError, require
from gpupickle.redirecting.host import SEED_MASK, Handle, ignore
from gpupickle.redirecting.scope import NeedsGPUError, pretends

PACKAGES = ("cupy", "cupyx")

# By the start of a module's name, the longest first: the module that does its work.
_COUNTERPARTS = {"cupyx.scipy": "scipy", "cupy.sparse": "scipy.sparse", "cupy": "numpy"}


class _NoSuchModule(DeviceError, ModuleNotFoundError):
    pass


class _NoSuchName(DeviceError, AttributeError):
    pass


def is_public(module: str) -> bool:
    return "._" not in module


@functools.cache
def stand_in_for(name: str) -> ModuleType:
    """The stand-in for a module. A private one, which pickles name, is taken for its parent."""
    if name.startswith(("cupy.linalg._", "cupy.lib._")):  # which define `cupy.dot` and its like
        top, parent = stand_in_for("cupy"), stand_in_for(name.partition("._")[0])
        module = ModuleType(name)
        vars(module)["__getattr__"] = lambda key: getattr(top if hasattr(top, key) else parent, key)
        return module
    if not is_public(name):
        return stand_in_for(name.partition("._")[0])
    counterpart = _counterpart(name)
    if counterpart is None and name not in _DIFFERENCES:
        raise _NoSuchModule(str(NeedsGPUError.of(name)))
    return _Module(name, counterpart)


def _counterpart(name: str) -> ModuleType | None:
    for start, other in _COUNTERPARTS.items():
        if f"{name}.".startswith(f"{start}."):
            require(other, f"{name} without a GPU")
            with contextlib.suppress(ModuleNotFoundError):
                return importlib.import_module(other + name.removeprefix(start))
            break
    return None


class _Module(ModuleType):
    def __init__(self, name: str, counterpart: ModuleType | None) -> None:
        super().__init__(name, f"Stands in for {name} where there is no GPU.")
        self.__spec__ = ModuleSpec(name, None)
        self.__counterpart = counterpart
        self.__members: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if devices.real_cupy_applies():
            return getattr(importlib.import_module(self.__name__), name)
        return self._member(name)

    def _member(self, name: str) -> Any:
        if name not in self.__members:
            self.__members[name] = self.__find(name)
        return self.__members[name]

    def __find(self, name: str) -> Any:
        differences, path = _DIFFERENCES.get(self.__name__, {}), f"{self.__name__}.{name}"
        if name == "__all__":
            names = {*differences, *getattr(self.__counterpart, "__all__", ())}
            return [each for each in names - _NOT_STARRED if not each.startswith("_")]
        if name in differences:
            value = differences[name]
            return _Function(value, path, converts=False) if inspect.isfunction(value) else value
        if name.startswith("_") and name != "_core":
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        value = getattr(self.__counterpart, name, _ABSENT)
        if path not in _DIFFERENCES and value is not _ABSENT and not inspect.ismodule(value):
            return _adapted(value, path)
        try:
            return stand_in_for(path)
        except _NoSuchModule as error:
            raise _NoSuchName(str(error)) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


_ABSENT = object()
# Of NumPy's names, those that CuPy lacks and that are slow to import, or cannot be by that name.
_NOT_STARRED = {"core", "ctypeslib", "emath", "f2py", "test", "testing", "typing"}


def _adapted(value: Any, path: str) -> Any:
    """One of NumPy's or SciPy's names, made to give arrays as CuPy does."""
    if isinstance(value, type):
        is_matrix = value.__module__.startswith("scipy.sparse.") and hasattr(value, "_format")
        return arrays.sparse_class(value) if is_matrix and value._format != "und" else value  # type: ignore[attr-defined]
    if path in ("cupy.r_", "cupy.c_", "cupy.mgrid", "cupy.ogrid"):
        return _Items(value)
    if not callable(value):
        return value
    if path.startswith("cupy.random."):
        return _Function(functools.partial(_draw, path.rpartition(".")[2]), path)
    return _Function(value, path)


class _Items:
    """Gives the items of one of NumPy's makers of arrays, or of an ``.npz`` file, as CuPy's."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getitem__(self, key: Any) -> Any:
        return arrays.as_cupy(self._source[key])

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __iter__(self) -> Any:
        return iter(self._source)

    def __enter__(self) -> "_Items":
        return self

    def __exit__(self, *error: object) -> None:
        self._source.close()


def _load(*args: Any, **options: Any) -> Any:
    loaded = np.load(*args, **options)
    return _Items(loaded) if isinstance(loaded, np.lib.npyio.NpzFile) else arrays.as_cupy(loaded)


class _Function:
    """A function whose results are arrays as CuPy's are. It is saved under CuPy's name for it."""

    def __init__(self, function: Callable[..., Any], path: str, converts: bool = True) -> None:
        self.__wrapped__, self._path, self._converts = function, path, converts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        return arrays.as_cupy(result) if self._converts else result

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)  # such as `add.reduce`
        return arrays.returning_cupy(value) if callable(value) and name[0] != "_" else value

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (":".join(self._path.rsplit(".", 1)),)

    def __deepcopy__(self, memo: Any) -> "_Function":
        return self


# Random numbers


def _with_dtype(draw: Callable[..., Any]) -> Callable[..., Any]:
    """All of CuPy's distributions take a dtype, and few of NumPy's."""

    @functools.wraps(draw)
    def call(*args: Any, **kwargs: Any) -> Any:
        takes_it = "dtype" in (draw.__doc__ or "").strip().partition("\n")[0]
        dtype = None if takes_it else kwargs.pop("dtype", None)
        drawn = draw(*args, **kwargs)
        return np.asarray(drawn, dtype) if isinstance(drawn, int | float | np.ndarray) else drawn

    return call


class Generator:
    """One of NumPy's generators, drawing arrays as CuPy's does."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._generator, name)
        return arrays.returning_cupy(_with_dtype(value)) if callable(value) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._generator,), 0)

    def __deepcopy__(self, memo: Any) -> "Generator":
        return Generator(copy.deepcopy(self._generator, memo))


class RandomState(Generator):
    def __init__(self, seed: Any = None, method: Any = None) -> None:
        super().__init__(np.random.RandomState(seed))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Of a real one, only the seed means anything away from its GPU."""
        self._generator = np.random.RandomState(int(state.get("_rk_seed", 0)) % 2**32)


_STATE = [RandomState()]  # the pretended GPU's, which is apart from NumPy's own


def _draw(name: str, /, *args: Any, **options: Any) -> Any:
    method = "random_sample" if name in ("ranf", "sample") else name
    return getattr(_STATE[0], method)(*args, **options)


def _seed(seed: Any = None) -> None:
    _STATE[0].seed(None if seed is None else (int(seed) ^ SEED_MASK) % 2**32)


# What has no CPU form


class Kernel(Handle):
    """Modules define kernels as they are imported, so only running one is refused."""

    __setstate__ = ignore

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise NeedsGPUError.of(f"CuPy's {type(self).__name__}")

    def get_function(self, name: str) -> "Kernel":
        return self

    compile = __getitem__ = __call__


_KERNELS = {
    name: type(name, (Kernel,), {})
    for name in ("RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel")
}


class PickledUfunc(_Function):
    """One of CuPy's own functions in a file, which is known by the name of its kernel."""

    def __new__(cls, *pickled: Any) -> "PickledUfunc":
        function = super().__new__(cls)
        _Function.__init__(function, Kernel(), "cupy.ufunc")
        return function

    __init__ = ignore

    def __setstate__(self, state: Any) -> None:
        if type(state) is dict:  # that of `cupy.matmul`, which is written in Python
            state = ["cupy_matmul"] if state.get("__name__") == "matmul" else []
        names = (_UFUNC_NAME.fullmatch(field) for field in state if type(field) is str)
        if match := next(filter(None, names), None):
            for module in map(stand_in_for, ("cupy", "cupyx.scipy.special")):
                with contextlib.suppress(AttributeError):  # a load may do this outside a scope
                    if isinstance(found := module._member(match[1]), _Function):
                        vars(self).update(vars(found))
                        return


# The kernels of `ellipk` and `ellipkm1` bear each other's names.
_UFUNC_NAME = re.compile(r"(?:cupy|cupyx_scipy_special|cupyx_scipy)_(?!.*ellipk)(\w+)")


def _unchanged(function: Any = None, **options: Any) -> Any:
    """A decorator that only makes things faster, written with or without its arguments."""
    return function if callable(function) else _unchanged


def _module_for(name: str, otherwise: str) -> Callable[..., ModuleType]:
    def get_array_module(*args: Any) -> ModuleType:
        on_device = any(map(arrays.is_on_device, args))
        return stand_in_for(name) if on_device else importlib.import_module(otherwise)

    return get_array_module


_DIFFERENCES: dict[str, dict[str, Any]] = {
    "cupy": {
        **_KERNELS,
        **dict.fromkeys(["asarray", "asanyarray"], arrays.asarray),
        **dict.fromkeys(["from_dlpack", "fromDlpack"], arrays.from_dlpack),
        **dict.fromkeys(["fuse", "memoize"], _unchanged),
        "__version__": "13.0.0",
        "ndarray": arrays.ndarray,
        "array": arrays.array,
        "ascontiguousarray": lambda a, dtype=None: arrays.array(a, dtype, False, "C", ndmin=1),
        "asfortranarray": lambda a, dtype=None: arrays.array(a, dtype, False, "F", ndmin=1),
        "put": lambda a, ind, v, mode="wrap": a.put(ind, v, mode),
        "load": _load,
        "asnumpy": arrays.asnumpy,
        "get_array_module": _module_for("cupy", "numpy"),
        "get_default_memory_pool": devices.MemoryPool,
        "get_default_pinned_memory_pool": devices.MemoryPool,
        "_default_memory_pool": devices.MemoryPool(),
        "is_available": pretends,
        "clear_memo": ignore,
    },
    "cupy.random": {
        "RandomState": RandomState,
        "default_rng": lambda seed=None: Generator(np.random.default_rng(seed)),
        "seed": _seed,
        "get_random_state": lambda: _STATE[0],
        "set_random_state": lambda rs: _STATE.__setitem__(0, rs),
    },
    "cupy.cuda": devices.CUDA,
    "cupy.cuda.device": devices.DEVICE,
    "cupy.cuda.memory": devices.MEMORY,
    "cupy.cuda.stream": devices.STREAM,
    "cupy.cuda.runtime": devices.RUNTIME,
    "cupy.cuda.nvtx": dict.fromkeys(["RangePush", "RangePop", "Mark"], ignore),
    "cupyx": {
        "scatter_add": arrays.scattering(np.add),
        "scatter_max": arrays.scattering(np.maximum),
        "scatter_min": arrays.scattering(np.minimum),
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "empty_pinned": np.empty,
        "zeros_pinned": np.zeros,
        "errstate": lambda **options: contextlib.nullcontext(),
    },
    "cupyx.jit": {"rawkernel": lambda **options: _KERNELS["RawKernel"]},
    "cupyx.scipy": {"get_array_module": _module_for("cupyx.scipy", "scipy")},
}
