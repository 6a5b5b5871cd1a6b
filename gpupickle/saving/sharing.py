"""Decide which arrays that overlap in memory are to overlap after loading.

They are tied only where a write to one would have reached the other.
"""

import functools
from collections.abc import Collection
from typing import Any

from gpupickle.arrays.memory import Deferred, Memory
from gpupickle.arrays.payloads import overlapping
from gpupickle.arrays.record import Record
from gpupickle.format.strides import Layout, extent
from gpupickle.objects.find_arrays import named_arrays
from gpupickle.saving.refills import Refills, writes_to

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
