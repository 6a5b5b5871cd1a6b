"""Write a file of ours."""

import errno
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

from gpupickle.format import layout, table
from gpupickle.format.index import Index
from gpupickle.format.layout import Header, Run, checksum
from gpupickle.format.workers import Progress, Stage, map_runs

Fetch = Callable[[int, int, int], object]  # (start within the payload, host address, size)

_COPYING_FILES = (io.BufferedWriter, io.BufferedRandom, io.BytesIO, io.FileIO)


class Writer:
    """The bytes of one file, all settled but for the payloads, which are fetched as needed."""

    def __init__(
        self, index: Index, graph: bytes, fetches: Sequence[Fetch], *, ordered: bool = False
    ) -> None:
        """With `ordered`, the payloads are fetched first to last, by the calling thread."""
        self._fetches = fetches
        self._ordered = ordered
        front = layout.wrap_index(index.encode())
        sizes = (payload.nbytes for payload in index.payloads)
        self._runs, self._end = layout.plan(sizes, layout.HEADER_SIZE + len(front))
        self._back = table.spell(index), graph
        pieces = sum(len(run.pieces) for run in self._runs)
        self.total = self._end + sum(map(len, self._back)) + layout.trailer_size(pieces)
        parts = front, *self._back
        header = Header(layout.VERSION, 0, self.total, *map(len, parts), *map(checksum, parts))
        self._front = header.encode() + front

    def write(self, file: Any, progress: Progress | None = None) -> None:
        """Write to any binary file."""

        def store(data: memoryview, _: int) -> None:
            write_all(file, data)

        self._write(store, False, progress)

    def write_new(self, descriptor: int, progress: Progress | None = None) -> None:
        """Fill an empty regular file, on several threads."""

        def store(data: memoryview, position: int) -> None:
            while data:
                count = os.pwrite(descriptor, data, position)
                data, position = data[count:], position + count

        _reserve(descriptor, self.total)
        self._write(store, not self._ordered, progress)

    def _write(
        self, store: Callable[[memoryview, int], None], threaded: bool, progress: Progress | None
    ) -> None:
        fetches = self._fetches

        def write_run(run: Run, stage: Stage) -> list[int]:
            # Hashing the staged copy keeps a file valid while another thread goes on training.
            view, address = stage
            checksums = []
            for payload, begin, size, at, lead_in in run.pieces:
                view[at - len(lead_in) : at] = lead_in
                fetches[payload](begin, address + at, size)
                checksums.append(checksum(view[at : at + size]))
            store(view[: run.nbytes], run.start)
            return checksums

        store(memoryview(self._front), 0)
        checksums = map_runs(write_run, self._runs, threaded=threaded, progress=progress)
        position = self._end
        for part in (*self._back, layout.trailer(checksums, self.total)):
            store(memoryview(part), position)
            position += len(part)


def _reserve(descriptor: int, nbytes: int) -> None:
    """Claim the space at once: writes are faster, and a full disk is found before the work."""
    if hasattr(os, "posix_fallocate") and nbytes > layout.PIECE:
        try:
            os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise


def write_all(file: Any, data: memoryview) -> None:
    """Write all of `data`, even to a raw file that takes a part at a time."""
    while data:
        # A file of unknown kind may keep what it is given, and the stage will be overwritten.
        count = file.write(data if type(file) in _COPYING_FILES else bytes(data))
        if not isinstance(file, io.RawIOBase):
            return
        if count is None:
            raise BlockingIOError(errno.EAGAIN, "the file is non-blocking, and is not ready")
        data = data[count:]
