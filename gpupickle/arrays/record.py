"""`Record`, the one neutral form through which every array passes, and the bytes it reaches."""

import ctypes
import functools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.allocate import allocate
from gpupickle.arrays.memory import HOST, Memory, Packed, address_of, bytes_at
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, Layout, extent, view

# `Record`: the one neutral form through which every array passes.

READ_ONLY = object()  # a record's `array`, if that is still in a file, and is read-only there
ONLY_JOINS = object()  # the `array` of a record that only keeps others in one payload
_WRITEABLE = 0x400  # asking NumPy for this flag by name warns, for what `broadcast_arrays` gives


class Record(NamedTuple):
    """An array of any library on any device."""

    layout: Layout
    library: str
    device: str
    memory: Memory
    start: int  # of its first element, within the memory
    array: Any  # the live array, or None for one that is still in a file
    owner: Any = None  # what keeps the memory alive, if that does not

    @classmethod
    def of(cls, host: Array, library: str, device: str, array: Any) -> "Record":
        """The record of an array whose values are those of a NumPy array."""
        return cls(Layout.of(host), library, device, HOST, address_of(host), array, host)

    @property
    def is_read_only(self) -> bool:
        """Whether it is of a NumPy array that refuses a write."""
        if isinstance(self.array, np.ndarray):
            return not self.array.flags.num & _WRITEABLE
        return self.array is READ_ONLY

    def to_numpy(self) -> Array:
        """A copy of the values on the host."""
        memory, layout = self.memory, self.layout
        low, high, has_gaps, _ = extent(layout)
        start = self.start + low
        memory.synchronize()
        if has_gaps:
            memory = packed = Packed(memory, self.start, layout)
            layout, start = packed.layout, 0
            low, high, _, _ = extent(layout)
        host = allocate(high - low)
        for done in range(0, host.nbytes, PIECE):
            memory.read(start + done, address_of(host) + done, min(PIECE, host.nbytes - done))
        return view(host, layout, -low)


# Which bytes of a memory some arrays reach, so that no others get into a file.
# Two columns of a table span nearly all of it, and the columns between them may be private.

Axes = tuple[tuple[int, int], ...]  # each a length and a stride, outermost first

_MOST_WORK: Any = 1000  # for NumPy's test of whether two arrays meet, which can take for ever


class Reach(NamedTuple):
    """Some bytes: a run of them at each place on a grid, whose lowest is `low`."""

    low: int
    high: int
    run: int
    axes: Axes

    def meets(self, other: "Reach") -> bool:
        """Whether the two have a byte in common. In doubt, they have."""
        try:
            return np.shares_memory(_unreadable(self), _unreadable(other), _MOST_WORK)
        except (RuntimeError, OverflowError):
            return True


def reaches_of(record: Record) -> list[Reach]:
    """The bytes of an array's elements, or of their fields if they have any."""
    low, high, _, size = extent(record.layout)
    low, high = record.start + low, record.start + high
    is_structured = isinstance(record.array, np.ndarray) and record.array.dtype.names
    fields = _fields(record.array.dtype) if is_structured else [(0, size)]
    return [
        Reach(low + offset, high - size + offset + width, *_grid(record.layout, width))
        for offset, width in fields
        if low < high and width
    ]


def _fields(dtype: np.dtype[Any]) -> list[tuple[int, int]]:
    """The offset and size of each run of fields. ``table[["a", "c"]]`` keeps "b" between two."""
    used = np.zeros(dtype.itemsize + 2, bool)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset + 1 :][: field.itemsize] = True
    edges = np.flatnonzero(np.diff(used)).reshape(-1, 2).tolist()
    return [(start, stop - start) for start, stop in edges]


@functools.lru_cache(maxsize=4096)
def _grid(layout: Layout, width: int) -> tuple[int, Axes]:
    """The run and the fewest axes that reach a layout's bytes. A sliding window needs no axis."""
    axes = [(width, 1)]
    for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        inner_length, inner_stride = axes[-1]
        steps, rest = divmod(stride, inner_stride)
        if length == 1 or (not rest and steps <= inner_length):
            axes[-1] = inner_length + (length - 1) * steps, inner_stride
        else:
            axes.append((length, stride))
    return axes[0][0], tuple(reversed(axes[1:]))


@functools.lru_cache(maxsize=1024)
def _unreadable(reach: Reach) -> Array:
    """An array that lies where a reach does, for NumPy to compute with its addresses."""
    shape, strides = zip(*reach.axes, (reach.run, 1), strict=True)
    data = reach.low + PIECE, True  # a position in a file may be 0, which is no address
    interface = {"version": 3, "typestr": "|u1", "shape": shape, "strides": strides, "data": data}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def is_dense(layout: Layout) -> bool:
    """Whether a layout's elements cover every byte from the lowest to the highest."""
    return not _grid(layout, extent(layout).itemsize)[1]


def is_gapless(reaches: Iterable[Reach], low: int, high: int) -> bool:
    """Whether unbroken runs cover every byte from `low` to `high`."""
    for reach in sorted(reaches):
        if not reach.axes and reach.low <= low:
            low = max(low, reach.high)
    return low >= high


class Reached(Memory):
    """A memory in which every byte outside some reaches reads as zero."""

    def __init__(self, memory: Memory, reaches: Iterable[Reach]) -> None:
        self.ordered = memory.ordered
        self._memory = memory
        self._reaches = set(reaches)

    def read(self, start: int, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)
        self.read_over(start, address, nbytes)

    def read_over(self, start: int, address: int, nbytes: int) -> None:
        """Copy the bytes that are reached, and leave the others at `address` as they are."""
        for first in range(start, start + nbytes, PIECE):
            stop = min(first + PIECE, start + nbytes)
            if near := [each for each in self._reaches if each.low < stop and first < each.high]:
                low = max(first, min(each.low for each in near))
                source = np.empty(min(stop, max(each.high for each in near)) - low, np.uint8)
                self._memory.read(low, address_of(source), source.nbytes)
                target = bytes_at(address + low - start, source.nbytes)
                for reach in near:
                    _copy(source, target, reach.low - low, reach.run, reach.axes)


def _copy(source: Array, target: Array, at: int, run: int, axes: Axes) -> None:
    """Copy the runs of a grid that begins `at` some offset, as far as they lie in the arrays."""
    if not axes:
        part = slice(max(at, 0), max(at + run, 0))
        target[part] = source[part]
        return
    (length, stride), inner = axes[0], axes[1:]
    row = run + sum((count - 1) * step for count, step in inner)
    touching = range(
        max((-at - row) // stride + 1, 0), min(-((at - source.size) // stride), length)
    )
    whole = range(max(-(at // stride), 0), min((source.size - at - row) // stride + 1, length))
    if whole:
        shape, strides = zip((len(whole), stride), *inner, strict=True)
        first = at + whole[0] * stride
        rows = np.ndarray(shape, f"V{run}", source, first, strides)
        np.ndarray(shape, f"V{run}", target, first, strides)[...] = rows
    before, after = range(touching.start, whole.start), range(whole.stop, touching.stop)
    for number in (*before, *after) if whole else touching:
        _copy(source, target, at + number * stride, run, inner)
