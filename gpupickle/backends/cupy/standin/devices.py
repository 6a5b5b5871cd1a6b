"""Where CuPy's devices lead, and what stands in for `cupy.cuda` where that is the CPU."""

import os
import sys
from typing import Any

from gpupickle.arrays.library import is_host
from gpupickle.backends.cupy.arrays import CuPy, HostDevice
from gpupickle.errors import NeedsGPUError
from gpupickle.redirecting.host import CAPABILITY, Event, Stream, ignore, memory_size
from gpupickle.redirecting.scope import is_redirecting, pretends, target_of
from gpupickle.redirecting.workers import count_of_none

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
    def attributes(self) -> dict[str, Any]:
        return {"MultiProcessorCount": os.cpu_count(), "MaxThreadsPerBlock": 1024, "WarpSize": 32}

    @property
    def mem_info(self) -> tuple[int, int]:
        return memory_size(), memory_size()


class _Stream(Stream):
    null: "_Stream"
    ptds: "_Stream"
    device_id, is_non_blocking, is_capturing = 0, False, bool

    def launch_host_func(self, callback: Any, arg: Any) -> None:
        callback(arg)

    def add_callback(self, callback: Any, arg: Any) -> None:
        callback(self, 0, arg)

    def begin_capture(self, mode: Any = None) -> None:
        raise NeedsGPUError.of("a CUDA graph")


_Stream.null = _Stream.ptds = _Stream()


class CUDARuntimeError(RuntimeError):
    """Never raised, but named by code that catches it."""


def _properties(device: int) -> dict[str, Any]:
    return {
        "name": b"cpu",
        "totalGlobalMem": memory_size(),
        "major": CAPABILITY[0],
        "minor": CAPABILITY[1],
        "multiProcessorCount": os.cpu_count(),
    }


NVTX = dict.fromkeys(
    ["RangePush", "RangePushC", "RangePop", "RangeStart", "RangeEnd", "Mark"], ignore
)
DEVICE = {
    "Device": Device,
    "get_device_id": int,
    "get_compute_capability": lambda: Device.compute_capability,
}
STREAM = {
    **dict.fromkeys(["Stream", "ExternalStream"], _Stream),
    "Event": Event,
    "get_current_stream": lambda device_id=-1: _Stream.null,
    "get_elapsed_time": Event.elapsed_time,
}
CUDA = {**DEVICE, **STREAM, "get_cuda_path": ignore, "is_available": pretends}
RUNTIME = {
    **dict.fromkeys(["setDevice", "deviceSynchronize", "streamSynchronize"], ignore),
    **dict.fromkeys(["profilerStart", "profilerStop"], ignore),
    **dict.fromkeys(["getDevice", "runtimeGetVersion", "driverGetVersion"], int),
    "getDeviceCount": lambda: int(pretends()) or count_of_none(),
    "getDeviceProperties": _properties,
    "memGetInfo": lambda: Device().mem_info,
    "is_hip": False,
    "CUDARuntimeError": CUDARuntimeError,
}
