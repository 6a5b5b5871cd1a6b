"""Read a run of bytes from another tool's file into new memory, on a few threads if it is long."""

import functools
import itertools

from zlib_ng import zlib_ng  # whose CRC-32 is over ten times as fast as zlib's

from gpupickle.arrays.allocate import allocate, part_to_fill
from gpupickle.errors import LoadError
from gpupickle.files.source import Source
from gpupickle.format.framing import PIECE, Run
from gpupickle.format.strides import Array
from gpupickle.format.workers import Stage, map_runs


def room_for(nbytes: int) -> Array:
    """Allocate the bytes that a file declares."""
    try:
        return allocate(nbytes)
    except (MemoryError, OverflowError, ValueError) as error:
        raise LoadError(
            f"it declares an array of {nbytes:,} bytes, for which there is no room"
        ) from error


def fill(host: Array, source: Source, start: int) -> int:
    """Fill an allocated array from `start` on, in a source that can seek. Returns its CRC-32."""

    def read_run(run: Run, _: Stage | None = None) -> list[tuple[int, int]]:
        part = part_to_fill(host, run.start, run.nbytes)
        source.read_at(start + run.start, part)
        return [(zlib_ng.crc32(part), run.nbytes)]  # while it is still in the cache

    if host.nbytes <= PIECE:
        return read_run(Run(0, host.nbytes, []))[0][0]
    bounds = itertools.pairwise([*range(0, host.nbytes, PIECE), host.nbytes])
    runs = [Run(low, high - low, []) for low, high in bounds]
    parts = map_runs(read_run, runs, threaded=source.descriptor is not None, staged=False)
    return functools.reduce(lambda crc, part: zlib_ng.crc32_combine(crc, *part), parts, 0)
