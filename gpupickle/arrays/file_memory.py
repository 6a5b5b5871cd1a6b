"""The bytes of a file as a `Memory`, tested against their checksums as they are read."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpupickle.arrays.memory import Memory, bytes_at
from gpupickle.errors import DamagedFileError
from gpupickle.files.source import Source
from gpupickle.format.framing import PIECE
from gpupickle.format.workers import Progress


class Hasher(Protocol):
    def update(self, data: Any, /) -> None: ...
    def intdigest(self) -> int: ...


class Check(NamedTuple):
    """The checksum of the bytes from `start` to `stop`."""

    start: int
    stop: int
    expected: int
    hasher: Callable[[], Hasher]


class ChecksumError(DamagedFileError):
    """Some bytes of a file fail their checksum. The reader goes on to name the arrays there."""

    def __init__(self, message: str = "it is damaged: an array fails its checksum") -> None:
        super().__init__(message)


class Unfinished(dict[tuple["FileMemory", int], tuple[int, Hasher]]):
    """The checks that reads have covered only a part of, each with how far it has got.

    A read that leaves its checks so saves reading their other bytes twice. That is for a reader
    who sets `is_allowed`, and calls `finish` before it trusts what it has read.
    """

    is_allowed = False

    def finish(self) -> None:
        for memory, number in list(self):
            if not memory.passes(number):
                raise ChecksumError()


class FileMemory(Memory):
    """A source that can seek. Position 0 is at `offset()` in it. `checks` are in order."""

    def __init__(
        self,
        source: Source,
        checks: Sequence[Check] = (),
        offset: Callable[[], int] = int,
        unfinished: Unfinished | None = None,
    ) -> None:
        self.ordered = source.descriptor is None  # threads cannot share a file's position
        self.checks = checks
        self._source = source
        self._offset = offset
        self._unfinished = Unfinished() if unfinished is None else unfinished
        self._passed: set[int] = set()

    def read(self, start: int, address: int, nbytes: int) -> None:
        first = bisect.bisect_right(self.checks, start, key=lambda check: check.stop)
        last = bisect.bisect_left(self.checks, start + nbytes, key=lambda check: check.start)
        numbers = [number for number in range(first, last) if number not in self._passed]
        if numbers:
            self._catch_up(numbers[0], start)
        self._fill(start, target := bytes_at(address, nbytes).data)
        for number in numbers:
            self._advance(number, start, target)

    def failed_checks(self, progress: Progress | None = None) -> Iterator[Check]:
        """Test whatever has not been read yet."""
        for number, check in enumerate(self.checks):
            if not self.passes(number, progress):
                yield check

    def passes(self, number: int, progress: Progress | None = None) -> bool:
        """Finish a check, by reading what it still lacks."""
        check = self.checks[number]
        position, hasher = self._resume(number)
        position = check.stop if number in self._passed else position
        if progress:
            progress(position - check.start)
        for chunk in self._chunks(position, check.stop):
            hasher.update(chunk)
            if progress:
                progress(len(chunk))
        if hasher.intdigest() == check.expected:
            self._passed.add(number)
        return number in self._passed

    def _catch_up(self, number: int, start: int) -> None:
        """Give a check what it lacks before `start`, if that is little, as a header is."""
        position, hasher = self._resume(number)
        if 0 < start - position <= PIECE:
            hasher.update(next(self._chunks(position, start)))
            position = start
        self._unfinished[self, number] = position, hasher

    def _advance(self, number: int, start: int, data: memoryview) -> None:
        """Give a check the bytes that have been read from `start`, if it has got that far."""
        position, hasher = self._resume(number)
        stop = self.checks[number].stop
        if start <= position < (end := min(stop, start + len(data))):
            hasher.update(data[position - start : end - start])
            position = end
        self._unfinished[self, number] = position, hasher
        if (position == stop or not self._unfinished.is_allowed) and not self.passes(number):
            raise ChecksumError()

    def _resume(self, number: int) -> tuple[int, Hasher]:
        """Take a check's progress out of the table, so that no other thread goes on with it."""
        check = self.checks[number]
        return self._unfinished.pop((self, number), None) or (check.start, check.hasher())

    def _chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        buffer = np.empty(min(PIECE, stop - start), np.uint8).data
        for position in range(start, stop, PIECE):
            self._fill(position, buffer[: stop - position])
            yield buffer[: stop - position]

    def _fill(self, start: int, target: memoryview) -> None:
        position = self._source.position  # a pickle in the same file may be running
        self._source.read_at(self._offset() + start, target)
        if self.ordered:
            self._source.seek(position)
