"""The stand-ins for CuPy's modules: a table of what differs, and NumPy or SciPy for the rest."""

import contextlib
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

from gpupickle.backends.cupy.standin import arrays, devices, extras, memory, randomness
from gpupickle.errors import NeedsGPUError, require
from gpupickle.redirecting.host import Handle, ignore
from gpupickle.redirecting.scope import pretends

PACKAGES = ("cupy", "cupyx")

# By the start of a module's name, the longest first: the module that does its work.
_COUNTERPARTS = {"cupyx.scipy": "scipy", "cupy.sparse": "scipy.sparse", "cupy": "numpy"}


# The ends of the names that mean nothing without a GPU: NVIDIA's libraries and compilers.
_ON_GPU = re.compile(
    r".*\.(cublas|cudnn|cufft|curand|cusolver|cusparse|cutensor|cub|thrust|nccl|distributed|driver"
    r"|nvrtc|compiler|jitify|function|Function|Module|texture|graph|Graph|get_cu\w+_handle"
    r"|ipc\w+|jit\.\w+)(\..*)?"
)


class _ModuleOnGPU(NeedsGPUError, ModuleNotFoundError):
    pass


class _NameOnGPU(NeedsGPUError, AttributeError):
    pass


def _lack(path: str, on_gpu: type[NeedsGPUError], otherwise: type[Exception]) -> Exception:
    if _ON_GPU.fullmatch(path):
        return on_gpu.of(path)
    return otherwise(f"{path} is not in gpupickle's stand-in for CuPy")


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
        raise _lack(name, _ModuleOnGPU, ModuleNotFoundError)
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
        if value is _ABSENT and path in _FORMER_NAMES:
            value = operator.attrgetter(_FORMER_NAMES[path])(self.__counterpart)
        if path not in _DIFFERENCES and value is not _ABSENT and not inspect.ismodule(value):
            return _adapted(value, path)
        try:
            return stand_in_for(path)
        except ModuleNotFoundError:
            raise _lack(path, _NameOnGPU, AttributeError) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


_ABSENT = object()
# The names that CuPy has kept from NumPy 1, and what NumPy now calls each.
_FORMER_NAMES = {
    f"cupy.{former}": name
    for name, formers in {
        "inf": "Inf Infinity infty PINF",
        "nan": "NaN NAN",
        "float64": "float_",
        "complex64": "singlecomplex",
        "complex128": "cfloat complex_",
        "all": "alltrue",
        "any": "sometrue",
        "prod": "product",
        "cumprod": "cumproduct",
        "round": "round_",
        "trapezoid": "trapz",
        "exceptions.AxisError": "AxisError",
        "exceptions.ComplexWarning": "ComplexWarning",
        "exceptions.RankWarning": "RankWarning",
        "exceptions.VisibleDeprecationWarning": "VisibleDeprecationWarning",
    }.items()
    for former in formers.split()
}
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
        return _Function(functools.partial(randomness.draw, path.rpartition(".")[2]), path)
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


def _asfarray(a: Any, dtype: Any = np.float64) -> Any:
    return arrays.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else np.float64)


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


# What has no CPU form


class Kernel(Handle):
    """Modules define kernels as they are imported, so only running one is refused."""

    __setstate__ = ignore

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise NeedsGPUError.of(f"CuPy's {type(self).__name__}, which is written in CUDA C,")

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
        "asfarray": _asfarray,
        "in1d": arrays.returning_cupy(lambda *args, **options: np.isin(*args, **options).ravel()),
        "msort": lambda a: arrays.as_cupy(np.sort(a, axis=0)),
        "NINF": -np.inf,
        "PZERO": 0.0,
        "NZERO": -0.0,
        "load": _load,
        "asnumpy": arrays.asnumpy,
        "get_array_module": _module_for("cupy", "numpy"),
        "get_default_memory_pool": memory.MemoryPool,
        "get_default_pinned_memory_pool": memory.PinnedMemoryPool,
        "_default_memory_pool": memory.MemoryPool(),
        "is_available": pretends,
        "clear_memo": ignore,
        "disable_experimental_feature_warning": False,
    },
    "cupy.random": randomness.NAMES,
    "cupy.cuda": {**devices.CUDA, **memory.MEMORY, **memory.PINNED},
    "cupy.cuda.device": devices.DEVICE,
    "cupy.cuda.memory": memory.MEMORY,
    "cupy.cuda.stream": devices.STREAM,
    "cupy.cuda.runtime": devices.RUNTIME,
    "cupy.cuda.pinned_memory": memory.PINNED,
    "cupy.cuda.nvtx": devices.NVTX,
    "cupy.cuda.profiler": dict.fromkeys(["start", "stop"], ignore),
    **extras.MODULES,
    "cupyx.jit": {"rawkernel": lambda **options: _KERNELS["RawKernel"]},
    "cupyx.scipy": {"get_array_module": _module_for("cupyx.scipy", "scipy")},
}
