"""Where CuPy's devices lead, and what stands in for `cupy.cuda` where that is the CPU."""

import contextlib
import os
import sys
from typing import Any

from gpupickle.arrays.library import is_host
from gpupickle.backends.cupy.arrays import CuPy, HostDevice
from gpupickle.redirecting.host import CAPABILITY, Event, Handle, Stream, ignore, memory_size
from gpupickle.redirecting.scope import is_redirecting, pretends, target_of

_CUPY = CuPy()


def gpu_index(index: int) -> int | None:
    """The GPU that a request for one gets, or None for the CPU."""
    target = target_of(f"cuda:{max(index, 0)}", _CUPY)
    return None if is_host(target) else int(target.partition(":")[2])


def stands_in() -> bool:
    """Whether this thread is to have the stand-in for CuPy."""
    return is_redirecting() and gpu_index(0) is None


def real_cupy_applies() -> bool:
    """Whether code that still holds the stand-in, outside a scope, is to have the real thing."""
    return sys.modules.get("cupy") is not None and not stands_in()


class Device(HostDevice):
    id = 0
    compute_capability = "".join(map(str, CAPABILITY))

    def __new__(cls, device: Any = None) -> "Device":
        return super().__new__(cls, "cpu")

    def __deepcopy__(self, memo: Any) -> "Device":
        return self

    def __int__(self) -> int:
        return self.id

    @property
    def mem_info(self) -> tuple[int, int]:
        return memory_size(), memory_size()


class _Stream(Stream):
    null = ptds = Stream()


class MemoryPool(Handle):
    """A pool that holds nothing, since NumPy allocates for itself."""

    malloc = free_all_blocks = set_limit = ignore

    def used_bytes(self) -> int:
        return 0

    total_bytes = free_bytes = n_free_blocks = get_limit = used_bytes


class CUDARuntimeError(RuntimeError):
    """Never raised, but named by code that catches it."""


class OutOfMemoryError(MemoryError):
    """Never raised, but named by code that catches it."""


def _properties(device: int) -> dict[str, Any]:
    return {
        "name": b"cpu",
        "totalGlobalMem": memory_size(),
        "major": CAPABILITY[0],
        "minor": CAPABILITY[1],
        "multiProcessorCount": os.cpu_count(),
    }


MEMORY = {
    **dict.fromkeys(["MemoryPool", "MemoryAsyncPool", "PinnedMemoryPool"], MemoryPool),
    **dict.fromkeys(["set_allocator", "set_pinned_memory_allocator", "malloc_managed"], ignore),
    "using_allocator": lambda allocator=None: contextlib.nullcontext(),
    "OutOfMemoryError": OutOfMemoryError,
}
DEVICE = {"Device": Device, "get_device_id": int}
STREAM = {
    "Stream": _Stream,
    "Event": Event,
    "get_current_stream": _Stream,
    "get_elapsed_time": Event.elapsed_time,
}
CUDA = {**MEMORY, **DEVICE, **STREAM, "is_available": pretends}
RUNTIME = {
    **dict.fromkeys(["setDevice", "deviceSynchronize", "streamSynchronize"], ignore),
    **dict.fromkeys(["getDevice", "runtimeGetVersion", "driverGetVersion"], int),
    "getDeviceCount": lambda: int(pretends()),
    "getDeviceProperties": _properties,
    "memGetInfo": lambda: Device().mem_info,
    "is_hip": False,
    "CUDARuntimeError": CUDARuntimeError,
}
