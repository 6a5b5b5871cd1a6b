"""Bytes that live somewhere, and can be copied to the host a piece at a time."""

import contextvars
import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, Layout, extent

_WIDEST_GAP = 64 << 10  # reading across a wider gap costs more than a second copy does


class Memory:
    """An address space. Arrays can overlap only if their memories are equal."""

    ordered = False  # whether it must be read first byte to last, by the thread that saves
    can_pin = False

    def synchronize(self) -> None:
        """Wait for the device's work. Called before any `read`, by the thread that saves."""

    def read(self, start: int, address: int, nbytes: int) -> None:
        """Copy `nbytes` from `start` to a host address. Several threads may call at once."""
        raise NotImplementedError

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        """Pin some host memory for copies from this device, and return the function that unpins."""
        raise NotImplementedError


class _Host(Memory):
    def read(self, start: int, address: int, nbytes: int) -> None:
        ctypes.memmove(address, start, nbytes)


HOST = _Host()


class Deferred(Memory):
    """A C-ordered array that `fetch` brings to the host when its turn comes, and not before."""

    ordered = True

    def __init__(self, fetch: Callable[[], Array]) -> None:
        self._fetch = fetch
        self._array: Array | None = None

    def read(self, start: int, address: int, nbytes: int) -> None:
        if self._array is None:
            self._array = np.ascontiguousarray(self._fetch())
        HOST.read(address_of(self._array) + start, address, nbytes)
        if start + nbytes == self._array.nbytes:
            self._array = None


class Packed(Memory):
    """The elements of a view without the gaps between them, in the order of its strides."""

    def __init__(self, memory: Memory, start: int, layout: Layout) -> None:
        low, _, _, self._run = extent(layout)
        self._memory = memory
        self._start = start + low
        self._axes: list[tuple[int, int]] = []  # (length, stride), outermost first
        self.nbytes = self._run
        strides = list(layout.strides)
        for axis in sorted(range(len(strides)), key=lambda axis: abs(strides[axis])):
            length, stride = layout.shape[axis], abs(strides[axis])
            strides[axis] = self.nbytes * int(np.sign(strides[axis]))
            if length > 1 and stride:
                self.nbytes *= length
                if stride == self._run and not self._axes:
                    self._run *= length
                else:
                    self._axes.insert(0, (length, stride))
        self.layout = layout._replace(strides=tuple(strides))

    def read(self, start: int, address: int, nbytes: int) -> None:
        self._gather(self._start, self._axes, start, start + nbytes, address)

    def _gather(
        self, base: int, axes: list[tuple[int, int]], start: int, stop: int, address: int
    ) -> None:
        """Copy the packed bytes from `start` to `stop` of the block that has these axes."""
        if not axes:
            self._memory.read(base + start, address, stop - start)
            return
        (_, stride), *inner = axes
        row = self._run * math.prod(length for length, _ in inner)
        reach = self._run + sum((length - 1) * step for length, step in inner)
        while start < stop:
            number, within = divmod(start, row)
            first = base + number * stride
            rows = min((stop - start) // row, (PIECE - reach) // stride + 1)
            if within or rows < 2 or stride - reach > _WIDEST_GAP:
                size = min(row - within, stop - start)
                self._gather(first, inner, within, within + size, address)
            else:
                size = rows * row
                window = np.empty((rows - 1) * stride + reach, np.uint8)
                self._memory.read(first, address_of(window), window.nbytes)
                shape, steps = zip((rows, stride), *inner, strict=True)
                packed = np.ndarray(shape, f"V{self._run}", window, 0, steps).copy()
                HOST.read(address_of(packed), address, size)
            start, address = start + size, address + size


def address_of(array: Any) -> int:
    """The address of a NumPy array's first element."""
    address: int = array.__array_interface__["data"][0]
    return address


def bytes_at(address: int, nbytes: int) -> Array:
    """Host memory as an array, valid for as long as its owner keeps it."""
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


# The collectives that bring sharded arrays together, during `dump(gather=True)`.

ACTIVE: contextvars.ContextVar["Gathering | None"] = contextvars.ContextVar("gather", default=None)


class Gathering:
    """The collectives of one save. Every rank runs them all, in the order in which they came."""

    def __init__(self) -> None:
        self.signatures: list[str] = []
        self._collectives: list[Callable[[], Any]] = []
        self._done = 0

    def add(self, signature: str, collective: Callable[[], Any]) -> Callable[[], Any]:
        """Add a collective, and return the function with which the writer gets its result."""
        self.signatures.append(signature)
        self._collectives.append(collective)
        count = len(self._collectives)
        return lambda: self.run_until(count)

    def run_until(self, count: int) -> Any:
        result = None
        while self._done < count:
            self._done += 1
            del result  # before the next is made
            result = self._collectives[self._done - 1]()
        return result
