"""What `redirect()` changes in `numba.cuda`: launches, memory, streams and devices.

Numba's own switch for its simulator is read once, as it is imported. So a kernel stays what it is,
and each launch is looked at instead.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from numba import cuda
from numba.core import sigutils
from numba.cuda.cudadrv import devices

from gpupickle.arrays.library import Library, is_host
from gpupickle.backends.numba_cuda import arrays
from gpupickle.backends.numba_cuda.saved import DECLARED
from gpupickle.imports import ours
from gpupickle.patching import PLUMBING
from gpupickle.redirecting import host
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.redirecting.scope import pretends, target_of

Function = Callable[..., Any]

PLUMBING.add(__name__.rpartition(".")[0])

_SIMULATING = "backends.numba_cuda.simulating"
_THREADS = 32  # in a block, where Numba would ask the driver


class _Numba(Library):
    package = "numba"

    def devices(self) -> list[str]:
        count = devices.driver.get_device_count() if devices.driver.is_available else 0
        return [f"cuda:{index}" for index in range(count)]


_NUMBA = _Numba()


def _without_gpu(instead: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if is_host(target_of("cuda", _NUMBA)):
        return instead(*args, **kwargs)
    return original(*args, **kwargs)


# Kernels


def _jit(original: Function, func_or_sig: Any = None, *args: Any, **options: Any) -> Any:
    """Given signatures, Numba compiles at once. The kernel keeps them instead."""
    given = [func_or_sig] if sigutils.is_signature(func_or_sig) else func_or_sig
    if not (isinstance(given, list) and is_host(target_of("cuda", _NUMBA))):
        return original(func_or_sig, *args, **options)

    def decorate(function: Any) -> Any:
        kernel = original(function, *args, **options)
        pairs = map(sigutils.normalize_signature, given)
        signatures = [numba.core.typing.signature(result, *types) for types, result in pairs]
        setattr(kernel, DECLARED, signatures)
        return kernel

    return decorate


def _launch(launch: Any, *args: Any) -> None:
    sizes = launch.griddim, launch.blockdim, launch.sharedmem
    ours(f"{_SIMULATING}.launch")(launch.dispatcher, args, *sizes)


def _for_all(launch: Any, *args: Any) -> None:
    threads = launch.thread_per_block or min(_THREADS, launch.ntasks)
    if launch.ntasks:
        sizes = (-(-launch.ntasks // threads), 1, 1), (threads, 1, 1), launch.sharedmem
        ours(f"{_SIMULATING}.launch")(launch.dispatcher, args, *sizes)


def _reduce(
    reduction: Any, arr: Any, size: Any = None, res: Any = None, init: Any = 0, stream: Any = 0
) -> Any:
    values = arrays.in_kernel(arr)[:size]
    combine = ours(f"{_SIMULATING}.Launch")().function(reduction._functor)
    result = np.asarray(functools.reduce(combine, values, init)).astype(values.dtype)[()]
    if res is None:
        return result
    res[0] = result
    return None


def _core_of_ufunc(builder: Any, signature: Any) -> Any:
    if signature.return_type is None:
        signature = numba.njit(signature.args)(builder.pyfunc).nopython_signatures[0]
    return cuda.jit(signature, device=True)(builder.pyfunc), signature.return_type


def _broadcast(ufunc: Any, array: Any, shape: Any) -> Any:
    return np.broadcast_to(array, shape, subok=True)


# Streams and devices


class _Stream(host.Stream):
    def auto_synchronize(self) -> "_Stream":
        return self


def _nothing_held(*args: Any, **kwargs: Any) -> Iterator[None]:
    """What `contextlib.contextmanager` is given, for a block that needs nothing done."""
    yield


class _Device(host.Handle):
    """A GPU, which is also its own context."""

    id, name, compute_capability = 0, b"cpu", host.CAPABILITY
    WARP_SIZE, MULTIPROCESSOR_COUNT = 32, 1
    MAX_THREADS_PER_BLOCK = MAX_BLOCK_DIM_X = MAX_BLOCK_DIM_Y = 1024
    reset = synchronize = __enter__ = __exit__ = host.ignore
    device = property(lambda self: self)

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(host.memory_size(), host.memory_size())


def _select_device(original: Function, device_id: int) -> Any:
    target = target_of(f"cuda:{device_id}", _NUMBA)
    return _Device() if is_host(target) else original(int(target.partition(":")[2]))


def _if_pretended(answer: Function, original: Function, /, *args: Any) -> Any:
    """Answer a question by which code finds out whether there is a GPU."""
    return answer(*args) if pretends() and not _NUMBA.devices() else original(*args)


# What is called in place of each function of `numba.cuda`.
_API: dict[str, Function] = {
    **dict.fromkeys(["device_array", "mapped_array", "managed_array"], arrays.device_array),
    **dict.fromkeys(["stream", "default_stream", "external_stream"], _Stream),
    **dict.fromkeys(["legacy_default_stream", "per_thread_default_stream"], _Stream),
    **dict.fromkeys(["pinned", "defer_cleanup"], _nothing_held),
    **dict.fromkeys(["synchronize", "close"], host.ignore),
    "to_device": arrays.to_device,
    "pinned_array": arrays.host_array,
    "as_cuda_array": arrays.as_cuda_array,
    "is_cuda_array": arrays.is_cuda_array,
    "is_float16_supported": lambda: True,
    "get_current_device": _Device,
    "current_context": _Device,
    "event": host.Event,
    "event_elapsed_time": host.Event.elapsed_time,
}
# The same for methods, by their names within `numba.cuda`.
_METHODS: dict[str, Function] = {
    "dispatcher._LaunchConfiguration.__call__": _launch,
    "dispatcher.CUDADispatcher.specialize": lambda kernel, *args: kernel,
    "dispatcher.ForAll.__call__": _for_all,
    "Reduce.__call__": _reduce,
    "vectorizers.CUDAVectorize._compile_core": _core_of_ufunc,
    "vectorizers.CUDAUFuncMechanism.broadcast_device": _broadcast,
    "vectorizers.CUDAGeneralizedUFunc._broadcast_add_axis": _broadcast,
    "vectorizers.CUDAGeneralizedUFunc._broadcast_scalar_input": _broadcast,
    "cudadrv.devices._Runtime.ensure_context": _nothing_held,
    "cudadrv.devices._DeviceList.__getitem__": _Device,
}
_PROBES: dict[str, Function] = {
    "is_available": lambda: True,
    "detect": lambda: True,
    "cudadrv.devices._DeviceList.__len__": lambda gpus: 1,
    "cudadrv.devices._DeviceList.__iter__": lambda gpus: iter([_Device()]),
}


def install(patcher: RedirectPatcher) -> None:
    importlib.import_module("numba.cuda.vectorizers")
    wrappers: dict[str, Function] = {
        **{name: functools.partial(_without_gpu, x) for name, x in (_API | _METHODS).items()},
        **{name: functools.partial(_if_pretended, x) for name, x in _PROBES.items()},
        "jit": _jit,
        "select_device": _select_device,
    }
    patcher.wrap_after_import("numba.cuda", wrappers)
