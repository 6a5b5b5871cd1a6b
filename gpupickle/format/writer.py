"""Write a file of ours."""

from collections.abc import Callable
from typing import Any

from gpupickle.files.disk import NewFile, write_all
from gpupickle.format import framing, table
from gpupickle.format.framing import Header, Run, checksum
from gpupickle.format.index import Index
from gpupickle.format.workers import Progress, Stage, map_runs

Fetch = Callable[[int, int, int, int], object]  # (payload, start within it, host address, size)


class Writer:
    """The bytes of one file, all settled but for the payloads, which are fetched as needed."""

    def __init__(self, index: Index, graph: bytes, fetch: Fetch, *, ordered: bool = False) -> None:
        """With `ordered`, the payloads are fetched first to last, by the calling thread."""
        self._fetch = fetch
        self._ordered = ordered
        front = framing.wrap_index(index.encode())
        sizes = (payload.nbytes for payload in index.payloads)
        self._runs, self._end = framing.plan(sizes, framing.HEADER_SIZE + len(front))
        self._back = table.encode(index), graph
        pieces = framing.count_pieces(self._runs)
        self.total = self._end + sum(map(len, self._back)) + framing.trailer_size(pieces)
        parts = front, *self._back
        header = Header(framing.VERSION, 0, self.total, *map(len, parts), *map(checksum, parts))
        self._front = header.encode() + front

    def write(self, file: Any, progress: Progress | None = None) -> None:
        """Write to any binary file: on several threads if it is ours and its mount allows."""
        if isinstance(file, NewFile) and file.reserve(self.total) and not self._ordered:
            with file.out_of_order(self.total) as store:
                self._write(store, True, progress)
                return
            # The mount has refused the order after all, and the file is as it was.
        self._write(lambda data, _: write_all(file, data), False, progress)

    def _write(
        self, store: Callable[[memoryview, int], None], threaded: bool, progress: Progress | None
    ) -> None:
        fetch = self._fetch

        def write_run(run: Run, stage: Stage) -> list[int]:
            # Hashing the staged copy keeps a file valid while another thread goes on training.
            view, address = stage
            checksums = []
            for payload, begin, size, at, lead_in in run.pieces:
                view[at - len(lead_in) : at] = lead_in
                fetch(payload, begin, address + at, size)
                checksums.append(checksum(view[at : at + size]))
            store(view[: run.nbytes], run.start)
            return checksums

        store(memoryview(self._front), 0)
        checksums = map_runs(write_run, self._runs, threaded=threaded, progress=progress)
        position = self._end
        for part in (*self._back, framing.trailer(checksums, self.total)):
            store(memoryview(part), position)
            position += len(part)
