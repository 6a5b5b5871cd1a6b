"""Keep track of the bytes that an inert load leaves in its file, and of their checksums."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from gpupickle.arrays.file_memory import Check, FileMemory
from gpupickle.arrays.lazy import LazyArray, record_of_host
from gpupickle.arrays.memory import Memory
from gpupickle.arrays.record import Record
from gpupickle.errors import DamagedFileError
from gpupickle.files.source import Source, Spool
from gpupickle.format.strides import extent


class LeftInFile:
    """The memories of one inert load."""

    def __init__(self) -> None:
        self.memories: list[FileMemory] = []
        self._of_source: dict[Source, FileMemory] = {}

    @functools.cached_property
    def spool(self) -> Spool:
        return Spool()

    def add(self, source: Source, checks: Sequence[Check] = (), offset: int = 0) -> FileMemory:
        """Make a memory over a source, whose checks are then among those of the whole file."""
        self.memories.append(FileMemory(source, checks, offset))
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


def damage_error(
    arrays: Mapping[str, Any], spans: Sequence[tuple[Memory, int, int]]
) -> DamagedFileError:
    """The error that names the arrays which lie in these spans of memory."""

    def is_damaged(record: Record) -> bool:
        low, high, _, _ = extent(record.layout)
        return any(
            record.memory is memory and record.start + low < stop and record.start + high > start
            for memory, start, stop in spans
        )

    names = [repr(name) for name, array in arrays.items() if is_damaged(record_of_host(array))]
    more = f" and {len(names) - 8} more" if names[8:] else ""
    what = f"array {', '.join(names[:8])}{more}" if names else "a part of it"
    return DamagedFileError(f"it is damaged: {what} fails its checksum")
