"""Decide which arrays that overlap in memory are to overlap after loading.

They are tied only where a write to one would have reached the other.
"""

import ctypes
from collections.abc import Collection

import numpy as np

from gpupickle.arrays.memory import HOST, Deferred, Memory, address_of
from gpupickle.arrays.payloads import overlapping
from gpupickle.arrays.record import Record
from gpupickle.errors import warn
from gpupickle.format.strides import Layout, extent

_LARGEST_EXPANDED = 16 << 20  # a larger broadcast or sliding window stays compact, and read-only
_LARGEST_COPY = 1 << 20
_ALL_COPIES = 32 << 20
_SAMPLE = 256  # of an array that has no early copy: enough bytes to notice that it was refilled


class _Apart(Memory):
    """Some memory's bytes, as a space in which they overlap nothing else."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.ordered = memory.ordered

    def read(self, start: int, address: int, nbytes: int) -> None:
        self._memory.read(start, address, nbytes)


class EarlyCopies:
    """The bytes of host arrays as the pickler met them, before a `__getstate__` refilled them."""

    def __init__(self) -> None:
        self._taken: dict[int, tuple[Record, bytes]] = {}
        self._room = _ALL_COPIES

    def take(self, record: Record) -> None:
        if record.memory is HOST and id(record) not in self._taken:
            low, high, _, _ = extent(record.layout)
            fits = high - low <= min(_LARGEST_COPY, self._room)
            data = ctypes.string_at(
                record.start + low, high - low if fits else min(high - low, _SAMPLE)
            )
            self._taken[id(record)] = record, data
            self._room -= len(data)

    def changed(self) -> set[int]:
        """The ids of the records whose bytes are no longer as they were."""
        return {
            key
            for key, (record, data) in self._taken.items()
            if data != ctypes.string_at(record.start + extent(record.layout).low, len(data))
        }

    def restored(self, record: Record) -> Record | None:
        """A record over the early copy of this one, if there is a whole one."""
        low, high, _, _ = extent(record.layout)
        _, data = self._taken.get(id(record), (None, b""))
        if len(data) < high - low:
            return None
        return record._replace(start=address_of(np.frombuffer(data, np.uint8)) - low, owner=data)


def settle(records: dict[int, Record], unshared: Collection[int], early: EarlyCopies) -> list[int]:
    """Move apart the records that must not be tied, and list those that must load read-only.

    `records` is changed in place. `unshared` has the ids of arrays that are copied on a write.
    """
    for key, record in records.items() if unshared else ():
        if id(record.array) in unshared:
            records[key] = record._replace(memory=_Apart(record.memory))
    if changed := early.changed():
        for group in _groups(records):
            if any(id(records[key]) in changed for key in group):
                _restore(records, group, early)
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


def _restore(records: dict[int, Record], group: list[int], early: EarlyCopies) -> None:
    restored = {key: early.restored(records[key]) for key in group}
    records.update({key: record for key, record in restored.items() if record})
    lost = [key for key, record in restored.items() if not record]
    if len(lost) > 1:
        warn(
            f"{len(lost)} arrays that share memory, one of shape {records[lost[0]].layout.shape}, "
            "changed during the save, and all get the last values. If a __getstate__ refills one "
            "staging array, have it return a copy"
        )


def _may_overlap_itself(layout: Layout) -> bool:
    """Whether two elements may have the same bytes, as in a broadcast or a sliding window."""
    low, high, _, reach = extent(layout)
    for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if length > 1 and stride < reach:
            return high > low
        reach += stride * (length - 1)
    return False
