"""The bytes of a file as a `Memory`, tested against their checksums as they are read."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.memory import Memory, bytes_at
from gpupickle.errors import DamagedFileError
from gpupickle.files.progress import Progress
from gpupickle.files.source import Source
from gpupickle.format.framing import PIECE


class Check(NamedTuple):
    """The checksum of the bytes from `start` to `stop`."""

    start: int
    stop: int
    expected: int
    compute: Callable[[Iterable[Any]], int]  # from those bytes, in chunks


class ChecksumError(DamagedFileError):
    """Some bytes of a file fail their checksum. The reader goes on to name the arrays there."""


class FileMemory(Memory):
    """A source that can seek. Position 0 is at `offset` in it. `checks` are in order."""

    def __init__(self, source: Source, checks: Sequence[Check] = (), offset: int = 0) -> None:
        self.ordered = source.descriptor is None  # threads cannot share a file's position
        self.checks = checks
        self._source = source
        self._offset = offset
        self._passed: set[int] = set()

    def read(self, start: int, address: int, nbytes: int) -> None:
        target = bytes_at(address, nbytes).data
        self._fill(start, target)
        first = bisect.bisect_right(self.checks, start, key=lambda check: check.stop)
        last = bisect.bisect_left(self.checks, start + nbytes, key=lambda check: check.start)
        for number in range(first, last):
            low, high, _, _ = self.checks[number]
            is_within = start <= low and high <= start + nbytes
            if not self._passes(
                number, [target[low - start : high - start]] if is_within else None
            ):
                raise ChecksumError("it is damaged: an array fails its checksum")

    def failed_checks(self, progress: Progress | None = None) -> Iterator[Check]:
        """Test whatever has not been read yet."""
        for number, check in enumerate(self.checks):
            if not self._passes(number):
                yield check
            if progress:
                progress(check.stop - check.start)

    def _passes(self, number: int, chunks: Iterable[Any] | None = None) -> bool:
        start, stop, expected, compute = self.checks[number]
        if number not in self._passed and compute(chunks or self._chunks(start, stop)) == expected:
            self._passed.add(number)
        return number in self._passed

    def _chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        buffer = np.empty(min(PIECE, stop - start), np.uint8).data
        for position in range(start, stop, PIECE):
            self._fill(position, buffer[: stop - position])
            yield buffer[: stop - position]

    def _fill(self, start: int, target: memoryview) -> None:
        position = self._source.position  # a pickle in the same file may be running
        self._source.read_at(self._offset + start, target)
        if self.ordered:
            self._source.seek(position)
