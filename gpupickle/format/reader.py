"""Read a file of ours, and check it."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping

from gpupickle.errors import DamagedFileError
from gpupickle.files.source import Source
from gpupickle.format import framing, table
from gpupickle.format.framing import Checksum, Header, Run, checksum
from gpupickle.format.index import Index
from gpupickle.format.workers import Progress, Stage, map_runs

InPlace = Mapping[int, Callable[[int, int], Iterable[memoryview]]]
Store = Callable[[int, int, int, int], object]  # (payload, start within it, host address, size)

_BAD_LEAD_IN = "the padding before a payload is damaged"


def is_ours(source: Source) -> bool:
    """Whether `dump` wrote a file. Either end tells, so damage to one cannot hide the checks."""
    if framing.begins_ours(source.head()):
        return True
    total = (source.size or 0) - source.position
    if total < framing.END_SIZE:
        return False
    start, tail = source.position, bytearray(framing.END_SIZE)
    source.read_at(start + total - framing.END_SIZE, memoryview(tail))
    source.seek(start)
    return framing.ends_ours(bytes(tail), total)


class Reader:
    """Reads the index at once; then `read_payloads` (optional) and `finish`, in that order."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.start = source.position
        self.header = header = Header.decode(source.read(framing.HEADER_SIZE))
        source.declare(header.total)
        source.need(header.total - framing.HEADER_SIZE)
        part = source.read(header.index_size)
        _check(part, header.index_checksum, "index")
        self.index = Index.decode(framing.unwrap_index(part))

        self.sizes = sizes = [payload.nbytes for payload in self.index.payloads]
        self.nbytes = sum(sizes)
        if self.nbytes > header.total:
            raise DamagedFileError("the index lists more data than the file holds")
        self._runs, self.end = framing.plan(sizes, framing.HEADER_SIZE + header.index_size)
        self._pieces = framing.count_pieces(self._runs)
        back = header.table_size + header.graph_size + framing.trailer_size(self._pieces)
        if self.end + back != header.total:
            raise DamagedFileError("the index and the header disagree about the file's size")
        self.example: bytes | None = None  # known after `finish`
        self._found: list[int] = []
        self._expected: list[int] = []

    def offsets(self) -> list[int]:
        """Where each payload begins in the source."""
        return framing.payload_starts(self._runs, self.start)

    def read_payloads(
        self,
        store: Store | None = None,
        in_place: InPlace | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Hand each piece to `store`, or where it saves a copy, read it straight to its place.

        `in_place` has a function for each such payload: (start, size) -> that place, in parts.
        """
        source = self.source.buffered(self.start + self.end - self.source.position)
        in_place = in_place or {}

        def read_run(run: Run, stage: Stage) -> list[int]:
            view, address = stage
            done, hashers = 0, {}
            for payload, begin, size, at, _ in run.pieces if in_place else ():
                if payload in in_place:
                    source.read_at(self.start + run.start + done, view[done:at])
                    hashers[payload], parts = Checksum(), in_place[payload](begin, size)
                    for part in source.read_parts(self.start + run.start + at, parts):
                        hashers[payload].update(part)
                    done = at + size
            source.read_at(self.start + run.start + done, view[done : run.nbytes])
            found: list[int] = []
            for payload, begin, size, at, lead_in in run.pieces:
                if view[at - len(lead_in) : at].tobytes() != lead_in:
                    raise DamagedFileError(_BAD_LEAD_IN)
                if payload in in_place:
                    found.append(hashers[payload].intdigest())
                    continue
                found.append(checksum(view[at : at + size]))
                if store:
                    store(payload, begin, address + at, size)
            return found

        threaded = source.descriptor is not None
        self._found = map_runs(read_run, self._runs, threaded=threaded, progress=progress)

    def check_lead_ins(self, mapped: mmap.mmap) -> None:
        """In place of `read_payloads`, check only the bytes between the payloads."""
        for run in self._runs:
            for _, _, _, at, lead_in in run.pieces:
                end = self.start + run.start + at
                if lead_in and mapped[end - len(lead_in) : end] != lead_in:
                    raise DamagedFileError(_BAD_LEAD_IN)

    def finish(self, *, compare_table: bool = False) -> bytes:
        """Read and check the rest, and return the graph."""
        header = self.header
        self.source.seek(self.start + self.end)
        rest = self.source.buffered(header.total - self.end)
        stored_table = rest.read(header.table_size)
        _check(stored_table, header.table_checksum, "table")
        if compare_table and stored_table != table.encode(self.index):
            raise DamagedFileError(
                "the table is not the one that the index implies: "
                "pickle.load would run something that gpupickle does not show"
            )
        graph = rest.read(header.graph_size)
        _check(graph, header.graph_checksum, "object graph")
        trailer = rest.read(framing.trailer_size(self._pieces))
        self._expected = framing.parse_trailer(trailer, self._pieces, header.total)
        self.example, graph = framing.split_example(graph)
        return graph

    def checksums(self) -> Iterator[tuple[int, int, int]]:
        """After `finish`: the start, stop and checksum of each lead-in and piece, in order."""
        expected = iter(self._expected)
        for run in self._runs:
            for _, _, size, at, lead_in in run.pieces:
                start = self.start + run.start + at
                if lead_in:
                    yield start - len(lead_in), start, checksum(lead_in)
                yield start, start + size, next(expected)

    def damaged(self) -> list[tuple[int, int]]:
        """After `finish`: the start and stop of each piece that `read_payloads` found damaged."""
        if self._found == self._expected:
            return []
        starts = ((self.start + r.start + at, n) for r in self._runs for _, _, n, at, _ in r.pieces)
        pieces = zip(starts, self._found, self._expected, strict=False)
        return [(start, start + n) for (start, n), found, expected in pieces if found != expected]


def _check(part: bytes, expected: int, name: str) -> None:
    if checksum(part) != expected:
        raise DamagedFileError(f"the {name} fails its checksum")
