"""Keep track of the bytes that a lazy load leaves in its file, and of their checksums."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpupickle.arrays.file_memory import Check, FileMemory, Unfinished
from gpupickle.arrays.lazy import (
    Box,
    Computed,
    LazyArray,
    is_raw,
    record_of_host,
    shape_of,
)
from gpupickle.arrays.memory import Memory
from gpupickle.arrays.record import Record
from gpupickle.errors import DamagedFileError, listing
from gpupickle.files.source import Source, Spool
from gpupickle.format.strides import Array, Layout, dtype_name, extent, numpy_dtype
from gpupickle.loading.folder import OneRankError
from gpupickle.unpickling.placement import ArrayPlacer


class LazyBytes:
    """The memories of one lazy load."""

    def __init__(self) -> None:
        self.memories: list[FileMemory] = []
        self.unfinished = Unfinished()
        self.decoded: list[LazyArray] = []  # those that a library checks, and only as it reads them
        self._of_source: dict[Source, FileMemory] = {}

    @functools.cached_property
    def spool(self) -> Spool:
        return Spool()

    def add(
        self, source: Source, checks: Sequence[Check] = (), offset: int | Callable[[], int] = 0
    ) -> FileMemory:
        """Make a memory over a source, whose checks are then among those of the whole file.

        An `offset` that takes a read to find can be a function, which is called when it is needed.
        """
        find = functools.cache(offset) if callable(offset) else lambda: offset
        self.memories.append(FileMemory(source, checks, find, self.unfinished))
        return self.memories[-1]

    def cover(self, source: Source, checks: Sequence[Check]) -> None:
        """Have these checks cover whatever arrays are found in a source."""
        self._of_source[source] = self.add(source, checks)

    def pass_over(self, source: Source, nbytes: int) -> tuple[Source, int]:
        """Move past the next bytes. Returns a source that has them, and where they begin."""
        source.need(nbytes)
        if source.size is None:
            return self.spool.source, self.spool.add(source, nbytes)
        source.seek(source.position + nbytes)
        return source, source.position - nbytes

    def skip(self, source: Source, nbytes: int) -> LazyArray:
        """Return the next bytes, unread."""
        source, start = self.pass_over(source, nbytes)
        if source not in self._of_source:
            self._of_source[source] = self.add(source)
        return LazyArray.of_bytes(self._of_source[source], start, nbytes)


def placed(array: Array | LazyArray, values: Array, placer: ArrayPlacer, library: str) -> Any:
    """Give the `values` of a file's array to a library, on the device that `placer` chooses."""
    record = record_of_host(array)
    values = np.asarray(values, values.dtype.newbyteorder("="), "C")
    dtype = record.layout.dtype if is_raw(record.layout.dtype) else dtype_name(values.dtype)
    block = placer.block(values.reshape(-1).view(np.uint8), library, record.device, dtype)
    return block.view(Layout.dense(dtype, values.shape))


def damage_error(
    arrays: Mapping[str, Any], spans: Sequence[tuple[Memory, int, int]]
) -> DamagedFileError:
    """The error that names the arrays which lie in these spans of memory."""

    def is_damaged(record: Record) -> bool:
        if isinstance(record.memory, Computed):
            return any(map(is_damaged, record.memory.sources))
        low, high, _, _ = extent(record.layout)
        return any(
            record.memory is memory and record.start + low < stop and record.start + high > start
            for memory, start, stop in spans
        )

    names = [name for name, array in arrays.items() if is_damaged(record_of_host(array))]
    what = f"array {listing(names)}" if names else "a part of it"
    return DamagedFileError(f"it is damaged: {what} fails its checksum")


# Arrays that several ranks saved in chunks, and the names of the files that ranks write.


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
