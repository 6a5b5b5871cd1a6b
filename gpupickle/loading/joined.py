"""Arrays that several ranks saved in chunks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import Box, Computed, LazyArray, shape_of
from gpupickle.arrays.record import Record
from gpupickle.format.strides import Array, Layout, extent, numpy_dtype
from gpupickle.loading.folder import OneRankError


class Joined(Computed):
    """An array that is read from its chunks. `ranks` is how many shared it, if that is known."""

    def __init__(self, shape: tuple[int, ...], dtype: str, ranks: int = 0) -> None:
        super().__init__(shape, numpy_dtype(dtype), self._gather)
        self.layout, self.ranks = Layout.dense(dtype, shape), ranks
        extent(self.layout)  # which refuses a shape that cannot be
        self.chunks: dict[tuple[int, ...], LazyArray] = {}  # by corner, so replicas count once

    def add(self, chunks: Mapping[tuple[int, ...], LazyArray]) -> None:
        whole = _box((0,) * len(self.layout.shape), self.layout.shape)
        for corner, array in chunks.items():
            if array.nbytes and corner not in self.chunks:
                box = _box(corner, array.shape)
                if _overlap(box, whole) != box or array.record.layout.dtype != self.layout.dtype:
                    raise ValueError(f"a chunk does not fit a tensor of shape {self.layout.shape}")
                self.chunks[corner] = array
                self.sources = [*self.sources, array.record]

    @property
    def is_whole(self) -> bool:
        sizes = (math.prod(array.shape) for array in self.chunks.values())
        return sum(sizes) == math.prod(self.layout.shape)

    def as_array(self) -> LazyArray:
        """A tensor, on the device of its first chunk. It has the chunks that come later too."""
        device = self.sources[0].device if self.sources else "cpu"
        return LazyArray(Record(self.layout, "torch", device, self, 0, None))

    def _gather(self, wanted: Box) -> Array:
        if not self.is_whole:
            raise OneRankError()
        values = np.zeros(shape_of(wanted), self.dtype)
        for corner, array in self.chunks.items():
            if (common := _overlap(box := _box(corner, array.shape), wanted)) is not None:
                values[_within(common, wanted)] = array.part(_within(common, box))
        return values


def joined_among(arrays: Mapping[str, Any]) -> dict[str, Joined]:
    memories = {name: x.record.memory for name, x in arrays.items() if isinstance(x, LazyArray)}
    return {name: memory for name, memory in memories.items() if isinstance(memory, Joined)}


def _box(corner: tuple[int, ...], shape: tuple[int, ...]) -> Box:
    return tuple(slice(at, at + length) for at, length in zip(corner, shape, strict=True))


def _overlap(one: Box, other: Box) -> Box | None:
    pairs = zip(one, other, strict=True)
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return box if all(axis.start < axis.stop for axis in box) else None


def _within(inner: Box, outer: Box) -> Box:
    """A box as it is counted from the corner of one that holds it."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)
