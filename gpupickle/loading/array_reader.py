"""Read the arrays of another tool's file into new memory, on a few threads if they are long."""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from zlib_ng import zlib_ng  # whose CRC-32 is over ten times as fast as zlib's

from gpupickle.arrays.allocate import SMALL, Arena
from gpupickle.errors import LoadError
from gpupickle.files.source import Source
from gpupickle.format.framing import Run
from gpupickle.format.strides import Array
from gpupickle.format.workers import SHORTEST_RUN, Stage, Workers, equal_runs

T = TypeVar("T")

_LARGEST_ARENA = 64 << 20  # but for one that holds a single, larger array


class ArrayReader(Workers):
    """The memory and the threads of one load, which meets its arrays one at a time."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._taken = 0

    def read(self, source: Source, nbytes: int) -> Array:
        """Read the next bytes of a source."""
        source.need(nbytes)
        host = self._allocate(nbytes, (source.size or 0) - source.position)
        if source.descriptor is None or nbytes < SMALL:
            source.readinto(host)
        else:
            self._fill(host, source, source.position, len)
            source.seek(source.position + nbytes)
        return host

    def read_with_crc(self, source: Source, start: int, nbytes: int) -> tuple[Array, int]:
        """Read some bytes of a source that can seek, and take their CRC-32."""
        host = self._allocate(nbytes, (source.size or 0) - start)
        if nbytes < SMALL:
            source.read_at(start, host.data)
            return host, zlib_ng.crc32(host.data)
        parts = self._fill(host, source, start, lambda part: (zlib_ng.crc32(part), len(part)))
        return host, functools.reduce(lambda crc, part: zlib_ng.crc32_combine(crc, *part), parts, 0)

    def _allocate(self, nbytes: int, left_in_file: int) -> Array:
        try:
            if nbytes < SMALL:
                return np.empty(nbytes, np.uint8)
            if nbytes > self._arena.room:
                # No more arrays may come, and a huge page that is begun takes all of its memory.
                spare = min(left_in_file, self._taken // 2, _LARGEST_ARENA)
                self._arena = Arena(max(nbytes, spare))
            self._taken += nbytes
            return self._arena.take(nbytes)
        except (MemoryError, OverflowError, ValueError) as error:
            raise LoadError(
                f"it declares an array of {nbytes:,} bytes, for which there is no room"
            ) from error

    def _fill(
        self, host: Array, source: Source, start: int, measure: Callable[[memoryview], T]
    ) -> list[T]:
        """Fill an array from `start` on, and `measure` each part while it is in the cache."""

        def read_run(run: Run, _: Stage | None = None) -> list[T]:
            part = host.data[run.start : run.start + run.nbytes]
            source.read_at(start + run.start, part)
            return [measure(part)]

        if host.nbytes <= SHORTEST_RUN:
            return read_run(Run(0, host.nbytes, []))
        runs = equal_runs(host.nbytes)
        return self.map_runs(read_run, runs, threaded=source.descriptor is not None, staged=False)
