"""The names of devices, and how bytes become the arrays of one library on one of them."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gpupickle.arrays.memory import address_of
from gpupickle.errors import DeviceError
from gpupickle.format.strides import Array, Layout, view
from gpupickle.imports import imported
from gpupickle.packages import ACCELERATORS as ACCELERATORS
from gpupickle.packages import DEVICE_NAME as DEVICE_NAME

T = TypeVar("T")

# The names of devices, such as "cpu" and "cuda:1".

ADDRESSABLE = ("cpu", "cuda", "mps", "xpu")  # the kinds on which torch's storages can be sliced


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def is_host(device: str) -> bool:
    return kind_of(device) == "cpu"


def normalize(device: str) -> str:
    """Write a device as gpupickle does inside: "cpu", or "kind:index"."""
    if device in ("cpu", "cpu:0"):
        return "cpu"
    return device if ":" in device else f"{device}:0"


# A value that names the host in place of a GPU equals any other that names the host, so that code
# sees the real device. A redirect tells it by its identity, and so can tell a transfer.
_IN_PLACE_OF: dict[int, tuple[object, str]] = {}


def standing_for(gpu: str, host: T) -> T:
    """Note for good that `host`, a new object that names the host, is there in place of a GPU."""
    _IN_PLACE_OF[id(host)] = host, gpu
    return host


def stands_for(device: object) -> str | None:
    """The GPU in whose place this very object names the host, if any."""
    return _IN_PLACE_OF.get(id(device), (None, None))[1]


@functools.cache
def host_for(gpu: str) -> str:
    """The string "cpu" that stands for a GPU."""
    return standing_for(gpu, b"cpu".decode())


def has_peers() -> bool:
    """Whether a GPU's work may be waiting for another process, as a receive of NCCL's does.

    To wait for the whole device could then take for ever, since that process may be waiting for
    this one. So only the caller's stream is waited for, as in ``torch.save``.
    """
    is_initialized = imported("torch.distributed", "is_initialized")
    return bool(is_initialized and is_initialized()) or "cupy.cuda.nccl" in sys.modules


# How bytes become the arrays of one library on one device.


class OutOfMemoryError(DeviceError):
    """A device has no room for an array."""

    @classmethod
    def on(cls, device: str, nbytes: int) -> "OutOfMemoryError":
        return cls(
            f"{device} is out of memory, with no room for {nbytes:,} more bytes; "
            'load with device="cpu", or map some of the arrays to another device'
        )


class Library:
    """Makes one library's arrays. This base class makes NumPy's.

    A *block* is a library's own handle on a run of bytes. Views of one block share them.
    """

    package = "numpy"  # what must be importable; without it, arrays load as NumPy's
    required = False  # whether that fall back needs missing="stub"
    numpy_on_cpu = False  # whether it has no arrays of its own on the CPU
    needs: tuple[tuple[str, str], ...] = ()  # a function in a file, and what it needs of a device

    def devices(self) -> list[str]:
        """The devices present, each as "kind:index", apart from the first CPU."""
        return []

    def has(self, device: str) -> bool:
        return device in self.devices()

    def supports(self, device: str, need: str) -> bool:
        """Whether a device has a dtype, or one of the `needs`."""
        return True

    def for_device(self, device: str) -> "Library":
        """The library that makes this one's arrays on a device."""
        return NUMPY if self.numpy_on_cpu and device == "cpu" else self

    def streams_to(self, device: str) -> bool:
        """Whether blocks there are filled by `write` alone, and never made by `adopt`."""
        return False

    def adopt(self, host: Array) -> Any:
        """A block over some writable bytes on the host, which it may keep."""
        return host

    def empty(self, nbytes: int, device: str) -> Any:
        """A block to be filled. Raises `OutOfMemoryError` if there is no room."""
        return np.empty(nbytes, np.uint8)

    def empty_arrays(self, layout: Layout, nbytes: int, count: int) -> tuple[list[Any], list[int]]:
        """New host arrays that have `nbytes` each to be filled, and the addresses of those.

        Returns none where that would be no quicker than a block and a view of it.
        """
        return [], []

    def write(self, block: Any, start: int, address: int, nbytes: int) -> None:
        """Copy to a block from a host address, and wait. Several threads may call at once."""
        ctypes.memmove(address_of(block) + start, address, nbytes)

    def split(self, block: Any, sizes: list[int], device: str) -> list[Any]:
        """Copy a block's consecutive parts to new blocks, on a device that it `streams_to`."""
        raise NotImplementedError

    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        """An array over a filled block. The caller has checked the bounds."""
        return view(block, layout, offset)

    def synchronize(self, device: str) -> None:
        """Wait for the device. Called between `empty` and `write`, which may use other streams."""

    def release(self) -> None:
        """Give unused device memory back, after a load that ran out of it."""


NUMPY = Library()


class KeyArray(np.ndarray[Any, Any]):
    """A tensor that was the key of a dict, and has loaded as a NumPy array for want of torch."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Registered(Library):
    """An array type from `register_array`."""

    def __init__(
        self, from_host: Callable[[Array, str], Any], present: Callable[[], list[str]]
    ) -> None:
        self._from_host = from_host
        self._present = present

    def devices(self) -> list[str]:
        return self._present()

    def has(self, device: str) -> bool:
        # Whether a kind of device that no backend knows is present, only `from_host` can tell.
        return kind_of(device) not in ACCELERATORS or super().has(device)

    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        host = view(block, layout, offset)
        try:
            return self._from_host(host, device)
        except Exception as error:
            if device == "cpu":  # a type that exists only on accelerators
                return host
            raise DeviceError(
                f'an array could not be made on {device} ({error!r}); try device="cpu"'
            ) from error
