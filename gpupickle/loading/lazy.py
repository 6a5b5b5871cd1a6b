"""Keep track of the bytes that a lazy load leaves in its file, and of their checksums."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpupickle.arrays.file_memory import Check, FileMemory, Unfinished
from gpupickle.arrays.lazy import (
    Computed,
    LazyArray,
    is_raw,
    record_of_host,
)
from gpupickle.arrays.memory import Memory
from gpupickle.arrays.record import Record
from gpupickle.errors import DamagedFileError, listing
from gpupickle.files.source import Source, Spool
from gpupickle.format.strides import Array, Layout, dtype_name, extent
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
