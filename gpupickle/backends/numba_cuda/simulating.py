"""Launch a kernel in Numba's simulator, and mend where that differs from the compiler."""

import contextvars
import functools
import math
import threading
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda, types
from numba.core.dispatcher import Dispatcher
from numba.cuda.args import ArgHint, In
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.simulator.kernel import BlockManager
from numba.cuda.simulator.kernelapi import FakeCUDAFp16, FakeCUDAModule

from gpupickle.backends.numba_cuda.arrays import in_kernel, numpy_type, shared
from gpupickle.backends.numba_cuda.saved import declared
from gpupickle.errors import NeedsGPUError
from gpupickle.patching import callers
from gpupickle.redirecting.kernels import KernelGlobals, note_slowness

Function = Callable[..., Any]

_MOST_THREADS = 1024  # in a block, on any GPU


def launch(kernel: Any, args: Any, grid: Any, block: Any, shared_bytes: int) -> None:
    if not 0 < math.prod(block) <= _MOST_THREADS:
        raise ValueError(f"a block has from 1 to {_MOST_THREADS} threads, not {math.prod(block)}")
    if kernel.targetoptions.get("link") or kernel.targetoptions.get("extensions"):
        raise NeedsGPUError.of("a Numba kernel that has extensions or links CUDA C")
    note_slowness("Numba")
    function = Launch(grid, block, shared_bytes).translate(kernel)
    arguments = [in_kernel(_unhinted(each)) for each in args]

    def work() -> None:
        with np.errstate(all="ignore"):
            function(*arguments)

    for point in np.ndindex(*grid):
        # In a context of its own, so that each of its threads does not enter the redirect.
        contextvars.Context().run(BlockManager(work, grid, block, False).run, point)


def _unhinted(value: Any) -> Any:
    if not isinstance(value, ArgHint):
        return value
    return np.array(shared(value.value)) if isinstance(value, In) else value.value


class Launch:
    """Gives the code of one launch what it names, as the simulator has it."""

    def __init__(
        self, grid: Any = (1, 1, 1), block: Any = (1, 1, 1), shared_bytes: int = 0
    ) -> None:
        self._cuda = _Cuda(grid, block, shared_bytes)
        self._functions: dict[int, Function] = {}

    def translate(self, value: Any) -> Any:
        if value is cuda:
            return self._cuda
        if isinstance(value, ModuleType) or type(value).__name__ == "SavedModule":
            return _Module(value, self.translate)
        if isinstance(value, CUDADispatcher | Dispatcher):  # a kernel may call either
            return functools.partial(self._call, value)
        if name := _NAMES.get(id(value)):
            return _OfThread(name) if name.endswith("Idx") else getattr(self._cuda, name)
        if getattr(value, "__module__", None) == "numba.cuda.libdevice":
            raise NeedsGPUError.of(f"Numba's libdevice.{value.__name__}")
        return _MATH.get(id(value)) or in_kernel(value)

    def function(self, function: Any) -> Function:
        if id(function) not in self._functions:
            names = KernelGlobals(function.__globals__, self.translate)
            cells = (CellType(self.translate(x.cell_contents)) for x in function.__closure__ or ())
            made = FunctionType(function.__code__, names, None, function.__defaults__, tuple(cells))
            self._functions[id(function)] = made
        return self._functions[id(function)]

    def _call(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = self.function(kernel.py_func)
        if len(signatures := declared(kernel)) != 1 or len(args) != len(signatures[0].args):
            return function(*args, **kwargs)
        result = function(*map(_converted, args, signatures[0].args))
        return _converted(result, signatures[0].return_type)


def _converted(value: Any, kind: Any) -> Any:
    if not isinstance(kind, types.Number | types.Boolean):
        return value
    return in_kernel(np.asarray(value).astype(numpy_type(kind))[()])


class _Module:
    def __init__(self, module: Any, translate: Function) -> None:
        self.__module, self.__translate = module, translate

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = self.__translate(getattr(self.__module, name))
        return value


class _OfThread:
    """`threadIdx` or `blockIdx`, for code that has imported it by name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, axis: str) -> Any:
        return getattr(getattr(threading.current_thread(), self._name), axis)


class _Fp16(FakeCUDAFp16):  # type: ignore[misc]
    hfloor = staticmethod(np.floor)  # the simulator's rounds up


class _Cuda(FakeCUDAModule):  # type: ignore[misc]
    """What ``cuda`` is within a kernel."""

    cbrt = staticmethod(np.cbrt)

    def __init__(self, grid: Any, block: Any, shared_bytes: int) -> None:
        super().__init__(grid, block, shared_bytes)
        self._dynamic = np.zeros(shared_bytes, np.uint8)
        self._static: dict[Any, Any] = {}
        self._shared = SimpleNamespace(array=self._shared_array)
        self._local = SimpleNamespace(array=_new_array)
        self._fp16 = _Fp16()

    def _shared_array(self, shape: Any, dtype: Any) -> Any:
        """The simulator's own takes two on one line for one, and threads may race to make it."""
        if shape == 0:
            count = len(self._dynamic) // numpy_type(dtype).itemsize
            return in_kernel(np.frombuffer(self._dynamic, numpy_type(dtype), count))
        frame = next(callers())
        return self._static.setdefault((frame.f_code, frame.f_lasti), _new_array(shape, dtype))

    @property
    def cg(self) -> Any:
        if math.prod(self.gridDim) > 1:  # blocks run one after another
            raise NeedsGPUError.of("a cooperative group of several blocks")
        return super().cg

    def _of_a_word(self, name: str, value: Any) -> Any:
        """The simulator takes every integer for 32 bits without a sign."""
        if not 0 <= value < 2**32:
            raise NeedsGPUError.of(f"cuda.{name} of {value}")
        return getattr(super(), name)(int(value))

    popc = functools.partialmethod(_of_a_word, "popc")
    ffs = functools.partialmethod(_of_a_word, "ffs")

    def __getattribute__(self, name: str) -> Any:
        # The first two depend on the width of an integer, which a kernel here does not know.
        if name not in ("brev", "clz"):
            try:
                return super().__getattribute__(name)
            except AttributeError:
                getattr(cuda, name)
        raise NeedsGPUError.of(f"cuda.{name}, which Numba's simulator lacks,")


def _new_array(shape: Any, dtype: Any) -> Any:
    return in_kernel(np.empty(shape, numpy_type(dtype)))


# By id, what kernels may import from `cuda` by name.
_NAMES = {
    id(value): name
    for name, value in vars(cuda).items()
    if str(getattr(value, "__module__", "")).startswith(
        ("numba.cuda.stubs", "numba.cuda.intrinsic")
    )
}
# Python's `math` raises where a GPU gives NaN or infinity, and rounds to an integer.
_AS_IN_NUMPY = "ceil cos cosh exp expm1 floor fmod log log10 log1p log2 sin sinh sqrt tan trunc"
_MATH: dict[int, Any] = {
    **{id(getattr(math, name)): getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{id(getattr(math, f"a{x}")): getattr(np, f"arc{x}") for x in ("cos", "sin", "cosh", "tanh")},
    id(math.pow): np.float_power,
}
