"""Where each part of a file of ours lies. docs/format.rst describes the same in prose."""

import functools
import json
import pickle as op
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from gpupickle.errors import DamagedFileError, LoadError

VERSION = 1
PROTOCOL = 5  # of pickle
ALIGNMENT = 64
# Payloads are cut into pieces wherever the file passes a multiple of this. Each has a checksum,
# and is hashed while still in cache. Writes so aligned let the kernel cache them in huge pages.
PIECE = 2 << 20

# Every version keeps the signature, the header's size and the places of the version, the flags
# and the header's checksum, so that an old reader can tell a new file from a damaged one.
_FIELDS = struct.Struct("<2I7Q")
_MAGIC = b"\x89gpupickle\r\n\x1a\n\0\0"
_BODY = len(_MAGIC) + _FIELDS.size + 8
SIGNATURE = op.PROTO + b"\x05" + op.SHORT_BINBYTES + bytes([_BODY]) + _MAGIC
HEADER_SIZE = 4 + _BODY + 1
_END_MAGIC = b"\x89end gpupickle\0\0" + op.POP + op.STOP
END_SIZE = 16 + len(_END_MAGIC)
_ANNEX_MAGIC = b"\x89gpupickle code\0"
_EXAMPLE_MAGIC = b"\x89gpupickle example\0"
_BYTES_OVERHEAD = 9  # BINBYTES8 and its length

checksum = xxhash.xxh3_64_intdigest
Checksum = xxhash.xxh3_64  # the same, of bytes that come in parts


class Header(NamedTuple):
    """Sizes and checksums of the parts, each counted with the opcodes around it."""

    version: int
    flags: int  # features that a reader must have; none exists yet
    total: int
    index_size: int
    table_size: int
    graph_size: int
    index_checksum: int
    table_checksum: int
    graph_checksum: int

    def encode(self) -> bytes:
        start = SIGNATURE + _FIELDS.pack(*self)
        return start + struct.pack("<Q", checksum(start)) + op.POP

    @classmethod
    def decode(cls, data: bytes) -> "Header":
        header = cls(*_FIELDS.unpack_from(data, len(SIGNATURE)))
        if header.encode() != data:
            raise DamagedFileError("the header fails its checksum")
        if header.version != VERSION or header.flags:
            raise LoadError(
                f"it has format version {header.version} and feature flags {header.flags:#x}, "
                f"but this gpupickle reads only version {VERSION} with none: upgrade gpupickle"
            )
        return header


def begins_ours(head: bytes) -> bool:
    """Whether a file begins with our signature, even with a byte or two of it damaged."""
    matches = sum(a == b for a, b in zip(head, SIGNATURE, strict=False))
    return matches >= len(SIGNATURE) - 2


def ends_ours(tail: bytes, total: int) -> bool:
    """Whether `tail` is the end of a file of ours that is `total` bytes long."""
    return tail.endswith(_END_MAGIC) and tail[-END_SIZE:][:8] == struct.pack("<Q", total)


def _popped(data: bytes) -> bytes:
    return op.BINBYTES8 + struct.pack("<Q", len(data)) + data + op.POP


def wrap_index(index: bytes) -> bytes:
    return _popped(index) + op.MARK  # the table gathers the payloads above this mark


def unwrap_index(part: bytes) -> bytes:
    index = part[_BYTES_OVERHEAD:-2]
    if wrap_index(index) != part:
        raise DamagedFileError("the index is not framed as the format demands")
    return index


def with_example(example: bytes | None, graph: bytes) -> bytes:
    """Begin a graph with an example, which any unpickler then discards."""
    return graph if example is None else _popped(_EXAMPLE_MAGIC + example) + graph


def split_example(part: bytes) -> tuple[bytes | None, bytes]:
    """The example that a graph begins with, if any, and the rest of the graph."""
    return _split(part, _EXAMPLE_MAGIC)


def wrap_annex(head: dict[str, Any], graph: bytes) -> bytes:
    """The opcodes that hold the code of the user's modules, which any unpickler discards."""
    return _popped(_ANNEX_MAGIC + json.dumps(head, separators=(",", ":")).encode() + b"\n" + graph)


def split_annex(part: bytes) -> tuple[bytes | None, bytes]:
    """An annex that a graph begins with, after any example, and the rest of the graph."""
    return _split(part, _ANNEX_MAGIC)


def _split(part: bytes, magic: bytes) -> tuple[bytes | None, bytes]:
    if not (part.startswith(op.BINBYTES8) and part.startswith(magic, _BYTES_OVERHEAD)):
        return None, part
    end = _BYTES_OVERHEAD + int.from_bytes(part[1:_BYTES_OVERHEAD], "little")
    if not part.startswith(op.POP, end):  # it is the object itself, or a part of that
        return None, part
    return part[_BYTES_OVERHEAD + len(magic) : end], part[end + 1 :]


def trailer(checksums: list[int], total: int) -> bytes:
    listed = struct.pack(f"<{len(checksums)}Q", *checksums)
    ending = struct.pack("<2Q", total, checksum(listed)) + _END_MAGIC[:-2]
    return _popped(listed + ending) + op.STOP


def trailer_size(pieces: int) -> int:
    return _BYTES_OVERHEAD + 8 * pieces + END_SIZE


def parse_trailer(data: bytes, pieces: int, total: int) -> list[int]:
    checksums = list(struct.unpack_from(f"<{pieces}Q", data, _BYTES_OVERHEAD))
    if trailer(checksums, total) != data:
        raise DamagedFileError("the trailer fails its checksum")
    return checksums


# A piece is (its payload, its start within that, its size, its place in the run, its lead-in).
# The lead-in lies just before the piece, and only a payload's first piece has one.
Piece = tuple[int, int, int, int, bytes]


class Run(NamedTuple):
    """Neighbouring pieces, read or written in one call."""

    start: int
    nbytes: int
    pieces: list[Piece]


_PADDINGS = [
    op.SHORT_BINBYTES + bytes([n]) + bytes(n) + op.POP + op.BYTEARRAY8 for n in range(ALIGNMENT)
]
_SHORTEST_LEAD_IN = len(_PADDINGS[0]) + 8


@functools.lru_cache(maxsize=4096)
def _lead_in(past_alignment: int, nbytes: int) -> bytes:
    padding = _PADDINGS[-(past_alignment + _SHORTEST_LEAD_IN) % ALIGNMENT]
    return padding + nbytes.to_bytes(8, "little")


def plan(sizes: Iterable[int], position: int) -> tuple[list[Run], int]:
    """Lay out payloads from `position` on. Returns their runs and where the last one ends."""
    runs = []
    start, cut = position, _next_cut(position)
    pieces: list[Piece] = []
    for payload, nbytes in enumerate(sizes):
        lead_in = _lead_in(position % ALIGNMENT, nbytes)
        begin = 0
        while lead_in or begin < nbytes:
            if position >= cut:
                runs.append(Run(start, position - start, pieces))
                start, cut, pieces = position, _next_cut(position), []
            position += len(lead_in)
            size = nbytes - begin
            if position + size > cut:
                size = min(size, _next_cut(position) - position)
            pieces.append((payload, begin, size, position - start, lead_in))
            position, begin, lead_in = position + size, begin + size, b""
    if pieces:
        runs.append(Run(start, position - start, pieces))
    return runs, position


def payload_starts(runs: Iterable[Run], first: int = 0) -> list[int]:
    """Where each payload of some planned runs begins, in a file that begins at `first`."""
    return [
        first + run.start + at for run in runs for _, begin, _, at, _ in run.pieces if not begin
    ]


def count_pieces(runs: Iterable[Run]) -> int:
    return sum(len(run.pieces) for run in runs)


def _next_cut(position: int) -> int:
    return position - position % PIECE + PIECE
