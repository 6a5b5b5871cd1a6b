"""Decide which arrays that overlap in memory are to overlap after loading.

They are tied only where a write to one would have reached the other.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.memory import HOST, Deferred, Memory, address_of
from gpupickle.arrays.payloads import Packing, overlapping
from gpupickle.arrays.record import ONLY_JOINS, Record
from gpupickle.errors import SaveError
from gpupickle.format.framing import PIECE, Checksum
from gpupickle.format.strides import Array, Layout, extent
from gpupickle.imports import imported
from gpupickle.objects.arrays import named_arrays

# Give each array the values that it had when the pickler met it, as pickle does.
# A save reads its arrays last. By then a `__getstate__` may have refilled one buffer for several
# objects. So before a user's pickling code runs, the arrays met since the last time are noted.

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


# Sharing

_LARGEST_EXPANDED = 16 << 20  # a larger broadcast or sliding window stays compact, and read-only


class _Apart(Memory):
    """Some memory's bytes, as a space in which they overlap nothing else."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.ordered = memory.ordered

    def read(self, start: int, address: int, nbytes: int) -> None:
        self._memory.read(start, address, nbytes)

    def synchronize(self) -> None:
        self._memory.synchronize()


def settle(
    records: dict[int, Record], unshared: Collection[int], refills: Refills, root: Any
) -> list[int]:
    """Move apart the records that must not be tied, and list those that must load read-only.

    `records` is changed in place. `unshared` has the ids of arrays that are copied on a write.
    """
    for key, record in records.items() if unshared else ():
        if id(record.array) in unshared:
            records[key] = record._replace(memory=_Apart(record.memory))
    if refills.turns:
        _separate_refilled(records, refills, root)
    read_only = {
        key for key, record in records.items() if record.library == "numpy" and record.is_read_only
    }
    for group in _groups(records) if read_only else ():
        if read_only.issuperset(group):  # no write reached them, so each can be a copy of its own
            copies = {key: copy for key in group if (copy := _copied(records[key]))}
            records.update(copies)
            read_only.difference_update(copies)
    return sorted(read_only)


def _copied(record: Record) -> Record | None:
    """A record in which each element has bytes of its own, or None if that is too large."""
    layout = record.layout
    if not _may_overlap_itself(layout):
        return record._replace(memory=_Apart(record.memory))
    if layout.nbytes > _LARGEST_EXPANDED:
        return None
    dense = Layout.dense(layout.dtype, layout.shape)
    return record._replace(layout=dense, memory=Deferred(record.to_numpy), start=0)


def _groups(records: dict[int, Record]) -> list[list[int]]:
    keys = list(records)
    return [[keys[n] for n in overlap.members] for overlap in overlapping(list(records.values()))]


def _separate_refilled(records: dict[int, Record], refills: Refills, root: Any) -> None:
    """Give each user of a staging buffer memory of its own, with the values that it put there."""
    earlier = refills.changed()
    held = functools.cache(lambda: set(map(id, named_arrays(root).values())))

    def was_refilled(members: list[Record]) -> bool:
        if any(id(record) in earlier for record in members):
            return True
        # Equal values leave no trace. But the views are new ones, from several `__getstate__`s.
        turns = {refills.turns.get(id(record)) for record in members}
        is_uncounted = len(turns) > 1 and writes_to(members[0].array) is None
        return is_uncounted and not any(id(record.array) in held() for record in members)

    for group in _groups(records):
        if was_refilled([records[key] for key in group]):
            for key in group:
                record = records[key]
                records[key] = earlier.get(
                    id(record), record._replace(memory=_Apart(record.memory))
                )


def _may_overlap_itself(layout: Layout) -> bool:
    """Whether two elements may have the same bytes, as in a broadcast or a sliding window."""
    low, high, _, reach = extent(layout)
    for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if length > 1 and stride < reach:
            return high > low
        reach += stride * (length - 1)
    return False
