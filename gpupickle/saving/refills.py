"""Give each array the values that it had when the pickler met it, as pickle does.

A save reads its arrays last. By then a `__getstate__` may have refilled one buffer for several
objects. So before a user's pickling code runs, the arrays met since the last time are noted.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.memory import HOST, address_of
from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.record import ONLY_JOINS, Record
from gpupickle.errors import SaveError
from gpupickle.format.framing import PIECE, Checksum
from gpupickle.format.strides import Array, Layout
from gpupickle.imports import imported

_ROOM = 8 << 20  # for copies; of other arrays only a checksum is kept


class TooLateError(Exception):
    """An array was refilled, and there had been no room for a copy of it."""


class _Note(NamedTuple):
    checksum: int | None
    writes: int | None
    copy: Record | None


class Refills:
    """The arrays that one save has met, and what they held."""

    def __init__(self) -> None:
        self.turns: dict[int, int] = {}  # by a record's id: how often users' code had run by then
        self._turn = 0
        self._waiting: list[Record] = []
        self._notes: dict[int, tuple[Record, _Note]] = {}
        self._room: float = _ROOM
        self._expected: list[int | None] | None = None

    def anew(self) -> "Refills":
        """Refills for a second attempt, which copies every array, and must meet the same values."""
        again = Refills()
        again._room, again._expected = np.inf, self._checksums()
        return again

    def meet(self, record: Record) -> None:
        is_live = record.array is not None and record.array is not ONLY_JOINS
        if self._turn and is_live and not record.memory.ordered and id(record) not in self.turns:
            self.turns[id(record)] = self._turn
            self._waiting.append(record)

    def before_users_code(self) -> None:
        self._turn += 1
        while self._waiting:
            record = self._waiting.pop()
            keeps_copy = record.layout.nbytes <= self._room
            self._room -= record.layout.nbytes * keeps_copy
            self._notes[id(record)] = record, _note(record, keeps_copy)

    def changed(self) -> dict[int, Record]:
        """By the id of each record that has been refilled, a record of its earlier values."""
        if self._expected is not None and not _agree(self._expected, self._checksums()):
            raise SaveError(
                "a __getstate__ refills one large buffer, with other values each time that it is "
                "called. Have it return a copy"
            )
        earlier = {}
        for key, (record, then) in self._notes.items():
            if then.writes != writes_to(record.array) or (
                then.checksum is not None and then.checksum != _checksum(_pieces(record))
            ):
                if then.copy is None:
                    raise TooLateError
                earlier[key] = then.copy
        return earlier

    def _checksums(self) -> list[int | None]:
        return [note.checksum for _, note in self._notes.values()]


def _agree(first: list[int | None], second: list[int | None]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or a == b for a, b in pairs)


def writes_to(array: Any) -> int | None:
    """torch's count of the writes to a tensor and its views. It shows a refill of equal values."""
    is_counted = isinstance(array, imported("torch", "Tensor") or ()) and not array.is_inference()
    return array._version if is_counted else None


def _note(record: Record, keeps_copy: bool) -> _Note:
    writes = writes_to(record.array)
    if keeps_copy:
        host = record.to_numpy()
        layout = Layout(record.layout.dtype, host.shape, host.strides)
        copy = record._replace(layout=layout, memory=HOST, start=address_of(host), owner=host)
        return _Note(_checksum(_pieces(copy)), writes, copy)
    if writes is not None and isinstance(record.array, imported("torch.nn", "Parameter")):
        return _Note(None, writes, None)  # a model's weights are too many to read twice more
    return _Note(_checksum(_pieces(record)), writes, None)


def _pieces(record: Record) -> Iterator[Array]:
    """The bytes that a file would get for an array now."""
    packing = Packing([record])
    packing.synchronize()
    nbytes = packing.payloads[0].nbytes
    stage = np.empty(min(nbytes, PIECE), np.uint8)
    for start in range(0, nbytes, PIECE):
        piece = stage[: nbytes - start]
        packing.fetch(0, start, address_of(piece), piece.nbytes)
        yield piece


def _checksum(pieces: Iterator[Array]) -> int:
    checksum = Checksum()
    for piece in pieces:
        checksum.update(piece.data)
    return checksum.intdigest()
