"""Memories whose elements are worked out as they are read, a few at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupickle.arrays.memory import Memory, bytes_at
from gpupickle.arrays.record import Record
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array

Box = tuple[slice, ...]  # a start and a stop on each axis of an array


class Elements(Memory):
    """The base of a memory that is a row of elements of one dtype."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype

    def elements(self, first: int, stop: int) -> Array:
        """The elements from `first` to `stop`, side by side."""
        raise NotImplementedError

    def read(self, start: int, address: int, nbytes: int) -> None:
        target, size = bytes_at(address, nbytes), self.dtype.itemsize
        for done in range(0, nbytes, PIECE):
            piece = target[done : done + PIECE]
            first, skipped = divmod(start + done, size)
            found = self.elements(first, first + math.ceil((skipped + piece.size) / size))
            piece[:] = found.view(np.uint8)[skipped : skipped + piece.size]


class Computed(Elements):
    """A C-ordered array of which `values_in` gives any box. It reads them from `sources`."""

    ordered = True

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        values_in: Callable[[Box], Any],
        sources: Sequence[Record] = (),
    ) -> None:
        super().__init__(dtype)
        self.sources = sources
        self._shape = shape
        self._values_in = values_in

    def elements(self, first: int, stop: int) -> Array:
        parts = (self._values_in(box) for box in _boxes(self._shape, first, stop))
        rows = [np.ravel(np.asarray(part, self.dtype)) for part in parts]
        return np.concatenate(rows, dtype=self.dtype)


def _boxes(shape: tuple[int, ...], first: int, stop: int) -> Iterator[Box]:
    """The boxes that hold the elements from `first` to `stop`, counted in C order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while first < stop:
        number, within = divmod(first, row)
        if not within and (rows := (stop - first) // row):
            yield slice(number, number + rows), *(slice(0, length) for length in shape[1:])
            first += rows * row
            continue
        end = min(row, within + stop - first)
        yield from ((slice(number, number + 1), *box) for box in _boxes(shape[1:], within, end))
        first += end - within


def tiles(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Cut an array into boxes of at most `most` elements, which follow one another in C order."""
    whole = tuple(slice(0, length) for length in shape)
    if math.prod(shape) <= most:
        yield whole
        return
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for index in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            rows = slice(start, min(start + step, shape[axis]))
            yield *(slice(n, n + 1) for n in index), rows, *whole[axis + 1 :]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)
