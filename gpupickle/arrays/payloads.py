"""Decide which records share a payload, and how each payload's bytes are fetched."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpupickle.arrays.memory import Memory, Packed
from gpupickle.arrays.record import Record
from gpupickle.format.index import Payload, View
from gpupickle.format.strides import extent
from gpupickle.format.writer import Fetch

_WIDEST_ALIGNMENT = 16  # of any dtype's elements


class Overlap(NamedTuple):
    """Some records, by number, and the bytes of one memory that they cover."""

    members: list[int]
    low: int
    high: int


class Packing:
    """Payloads for some records, in order of first use, and the view that each record becomes."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.payloads: list[Payload] = []
        self.fetches: list[Fetch] = []
        self.views: dict[int, View] = {}
        self._records = records
        # One memory of each kind on a device speaks for all the others.
        self.memories = {(type(r.memory), r.device): r.memory for r in records}.values()
        self.ordered = any(record.memory.ordered for record in records)
        for members, low, high in sorted(overlapping(records)):
            self._add(members, low, high)

    def synchronize(self) -> None:
        """Finish what is pending on every device that is to be read."""
        for memory in self.memories:
            memory.synchronize()

    def _add(self, members: list[int], low: int, high: int) -> None:
        layout, library, device, memory, start, _, _ = self._records[members[0]]
        _, _, has_gaps, itemsize = extent(layout)
        number = len(self.payloads)
        before = 0
        if len(members) > 1:
            records = [self._records[member] for member in members]
            itemsize, start = max((extent(r.layout).itemsize, r.start) for r in records)
            # Padding keeps the widest elements aligned, which torch cannot do without.
            itemsize = min(itemsize & -itemsize, _WIDEST_ALIGNMENT) or 1
            before = (low - start) % itemsize
            for member, record in zip(members, records, strict=True):
                self.views[member] = View(number, before + record.start - low, record.layout)
        elif has_gaps:
            memory = packed = Packed(memory, start, layout)
            low, high = 0, packed.nbytes
            self.views[members[0]] = View(number, -extent(packed.layout).low, packed.layout)
        else:
            self.views[members[0]] = View(number, start - low, layout)
        nbytes = before + high - low
        nbytes += -nbytes % (itemsize or 1) if nbytes else min(itemsize, _WIDEST_ALIGNMENT)
        self.payloads.append(Payload(nbytes, library, device))
        self.fetches.append(_fetch(memory, low, high, before, nbytes))


def overlapping(records: Sequence[Record]) -> Iterator[Overlap]:
    """Group the records whose bytes overlap."""
    spaces = defaultdict(list)
    for number, (layout, library, device, memory, start, _, _) in enumerate(records):
        low, high, _, _ = extent(layout)
        if low == high:
            yield Overlap([number], start, start)
        else:
            spaces[library, device, memory].append((start + low, start + high, number))
    for spans in spaces.values():
        spans.sort()
        members: list[int] = []
        begin = end = spans[0][0]
        for low, high, number in spans:
            if members and low >= end:
                yield Overlap(sorted(members), begin, end)
                members, begin = [], low
            members.append(number)
            end = max(end, high)
        yield Overlap(sorted(members), begin, end)


def _fetch(memory: Memory, low: int, high: int, before: int, total: int) -> Fetch:
    if 0 < total == high - low:
        return functools.partial(_fetch_plain, memory, low)
    return functools.partial(_fetch_padded, memory, low, high, before)


def _fetch_plain(memory: Memory, low: int, start: int, address: int, nbytes: int) -> None:
    memory.read(low + start, address, nbytes)


def _fetch_padded(
    memory: Memory, low: int, high: int, before: int, start: int, address: int, nbytes: int
) -> None:
    ctypes.memset(address, 0, nbytes)
    first, last = max(start, before), min(start + nbytes, before + high - low)
    if first < last:
        memory.read(low + first - before, address + first - start, last - first)
