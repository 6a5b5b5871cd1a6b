"""Decide which records share a payload, and how each payload's bytes are fetched."""

import ctypes
import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpupickle.arrays.memory import Memory, Packed
from gpupickle.arrays.record import Record
from gpupickle.format.index import Payload, View
from gpupickle.format.strides import Layout, extent

_WIDEST_ALIGNMENT = 16  # of any dtype's elements

# The start, the stop and the number of each record, by its library, device and memory.
_Spaces = dict[tuple[str, str, Memory], list[tuple[int, int, int]]]


class Overlap(NamedTuple):
    """Some records, by number, and the bytes of one memory that they cover."""

    members: list[int]
    low: int
    high: int


class Packing:
    """Payloads for some records, in order of first use, and the view that each record becomes."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.payloads: list[Payload] = []
        self.views: list[View] = []
        self._records = records
        self._sources: list[Record] = []  # of each payload: its memory, and where it starts there
        spaces = _spaces(records)
        # One memory of each kind on a device speaks for all the others.
        self.memories = {(type(memory), device): memory for _, device, memory in spaces}.values()
        self.ordered = any(memory.ordered for _, _, memory in spaces)
        ties = {member: tie for tie in _ties(spaces) for member in tie.members}
        tied_views: dict[int, View] = {}
        for number, record in enumerate(records):
            if number in ties:
                if number not in tied_views:
                    tied_views |= self._add_shared(*ties[number])
                self.views.append(tied_views[number])
            elif whole := _whole_payload(record.layout, record.library, record.device):
                self.views.append(View(len(self.payloads), 0, record.layout))
                self.payloads.append(whole)
                self._sources.append(record)
            else:
                self._add_uneven(record)

    def synchronize(self) -> None:
        """Finish what is pending on every device that is to be read."""
        for memory in self.memories:
            memory.synchronize()

    def fetch(self, payload: int, start: int, address: int, nbytes: int) -> None:
        """Copy some of a payload's bytes to a host address."""
        source = self._sources[payload]
        source.memory.read(source.start + start, address, nbytes)

    def _add_shared(self, members: list[int], low: int, high: int) -> dict[int, View]:
        """Add one payload for some records that overlap, and return their views by number."""
        records = [self._records[member] for member in members]
        itemsize, start = max((extent(r.layout).itemsize, r.start) for r in records)
        # Padding keeps the widest elements aligned, which torch cannot do without.
        itemsize = min(itemsize & -itemsize, _WIDEST_ALIGNMENT) or 1
        before = (low - start) % itemsize
        after = (low - before - high) % itemsize
        payload = len(self.payloads)
        self._add(records[0], records[0].memory, low, high, before, after)
        return {
            member: View(payload, before + record.start - low, record.layout)
            for member, record in zip(members, records, strict=True)
        }

    def _add_uneven(self, record: Record) -> None:
        """Add a lone array that is empty, has gaps, runs backwards or ends within an element."""
        layout, memory, start = record.layout, record.memory, record.start
        if extent(layout).has_gaps:
            memory = packed = Packed(memory, start, layout)
            layout, start = packed.layout, -extent(packed.layout).low
        low, high, _, itemsize = extent(layout)
        after = (low - high) % itemsize if high > low else min(itemsize, _WIDEST_ALIGNMENT)
        self.views.append(View(len(self.payloads), -low, layout))
        self._add(record, memory, start + low, start + high, 0, after)

    def _add(
        self, like: Record, memory: Memory, low: int, high: int, before: int, after: int
    ) -> None:
        self.payloads.append(Payload(before + high - low + after, like.library, like.device))
        if before or after or low == high:
            memory = _Padded(memory, low, high)
        self._sources.append(like._replace(memory=memory, start=low - before))


@functools.lru_cache(maxsize=4096)
def _whole_payload(layout: Layout, library: str, device: str) -> Payload | None:
    """The payload of a lone array, if that is simply the bytes from its first element on."""
    low, high, has_gaps, itemsize = extent(layout)
    is_whole = low == 0 < high and not has_gaps and not high % itemsize
    return Payload(high, library, device) if is_whole else None


def overlapping(records: Sequence[Record]) -> Iterator[Overlap]:
    """Group the records whose bytes overlap. One that overlaps no other is a group of its own."""
    yield from (ties := list(_ties(_spaces(records))))
    tied = {member for tie in ties for member in tie.members}
    for number, record in enumerate(records):
        if number not in tied:
            low, high, _, _ = extent(record.layout)
            yield Overlap([number], record.start + low, record.start + high)


def _spaces(records: Sequence[Record]) -> _Spaces:
    spaces: _Spaces = defaultdict(list)
    for number, (layout, library, device, memory, start, _, _) in enumerate(records):
        low, high, _, _ = extent(layout)
        spaces[library, device, memory].append((start + low, start + high, number))
    return spaces


def _ties(spaces: _Spaces) -> Iterator[Overlap]:
    """The groups of two or more records whose bytes overlap."""
    for spans in spaces.values():
        members: list[int] = []
        begin = end = 0
        for low, high, number in sorted(spans, key=operator.itemgetter(0)):
            if low == high:
                continue
            if members and low < end:
                members.append(number)
                end = max(end, high)
                continue
            if len(members) > 1:
                yield Overlap(sorted(members), begin, end)
            members, begin, end = [number], low, high
        if len(members) > 1:
            yield Overlap(sorted(members), begin, end)


class _Padded(Memory):
    """Some bytes of another memory, with zeros on both sides."""

    def __init__(self, memory: Memory, low: int, high: int) -> None:
        self._memory, self._low, self._high = memory, low, high

    def read(self, start: int, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)
        first, last = max(start, self._low), min(start + nbytes, self._high)
        if first < last:
            self._memory.read(first, address + first - start, last - first)
