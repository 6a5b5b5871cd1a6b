"""Decide which records share a payload, and how each payload's bytes are fetched."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpupickle.arrays.memory import Memory, Packed
from gpupickle.arrays.record import ONLY_JOINS, Reached, Record, is_dense, is_gapless, reaches_of
from gpupickle.format.index import Payload, View
from gpupickle.format.strides import Layout, extent

_WIDEST_ALIGNMENT = 16  # of any dtype's elements
_MOST_COMPARED = 256  # more views that interleave keep one payload, without a test of each pair

_Span = tuple[int, int, int]  # the start, the stop and the number of a record
_Spaces = dict[tuple[str, str, Memory], list[_Span]]  # by library, device and memory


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
        ties = {member: tie for tie in _ties(records, spaces) for member in tie.members}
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
        self._add(
            records[0], _reached(records, low - before, high + after), low - before, high + after
        )
        return {
            member: View(payload, before + record.start - low, record.layout)
            for member, record in zip(members, records, strict=True)
        }

    def _add_uneven(self, record: Record) -> None:
        """Add a lone array that is empty, has gaps, runs backwards or ends within an element."""
        layout, start = record.layout, record.start
        low, high, has_gaps, itemsize = extent(layout)
        after = (low - high) % itemsize if high > low else min(itemsize, _WIDEST_ALIGNMENT)
        if has_gaps:  # which packing leaves out, apart from those within an element
            is_opaque = layout.dtype.startswith("|V")
            source = _reached([record], start + low, start + high) if is_opaque else record.memory
            memory: Memory = (packed := Packed(source, start, layout))
            layout, after = packed.layout, 0
            low, high, _, _ = extent(layout)
            start = -low
        else:
            memory = _reached([record], start + low, start + high + after)
        self.views.append(View(len(self.payloads), -low, layout))
        self._add(record, memory, start + low, start + high + after)

    def _add(self, like: Record, memory: Memory, low: int, high: int) -> None:
        self.payloads.append(Payload(high - low, like.library, like.device))
        self._sources.append(like._replace(memory=memory, start=low))


def _reached(records: list[Record], low: int, high: int) -> Memory:
    """The records' memory, with zeros for the bytes from `low` to `high` that none reaches."""
    arrays = (record for record in records if record.array is not ONLY_JOINS)
    memory, reaches = records[0].memory, [each for array in arrays for each in reaches_of(array)]
    return memory if is_gapless(reaches, low, high) else Reached(memory, reaches)


@functools.lru_cache(maxsize=4096)
def _whole_payload(layout: Layout, library: str, device: str) -> Payload | None:
    """The payload of a lone array, if that is simply the bytes from its first element on."""
    low, high, _, itemsize = extent(layout)
    is_whole = low == 0 < high and is_dense(layout) and not high % itemsize
    return Payload(high, library, device) if is_whole and layout.dtype[:2] != "|V" else None


def overlapping(records: Sequence[Record]) -> Iterator[Overlap]:
    """Group the records whose bytes overlap. One that overlaps no other is a group of its own."""
    yield from (ties := list(_ties(records, _spaces(records))))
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


def _ties(records: Sequence[Record], spaces: _Spaces) -> Iterator[Overlap]:
    """The groups of two or more records that have bytes in common."""
    for spans in spaces.values():
        for chain in _chains(spans):
            for group in _meeting(records, chain):
                lows, highs, members = zip(*group, strict=True)
                if len(members) > 1:
                    yield Overlap(sorted(members), min(lows), max(highs))


def _chains(spans: list[_Span]) -> Iterator[list[_Span]]:
    """The groups of two or more spans, each of which begins before an earlier one has ended."""
    chain: list[_Span] = []
    end = 0
    for span in sorted(spans, key=operator.itemgetter(0)):
        low, high, _ = span
        if low == high:
            continue
        if chain and low < end:
            chain.append(span)
            end = max(end, high)
            continue
        if len(chain) > 1:
            yield chain
        chain, end = [span], high
    if len(chain) > 1:
        yield chain


def _meeting(records: Sequence[Record], chain: list[_Span]) -> list[list[_Span]]:
    """Divide a chain where its records only interleave, as a table's columns do."""
    if len(chain) > _MOST_COMPARED or all(is_dense(records[n].layout) for _, _, n in chain):
        return [chain]
    reaches = {span: reaches_of(records[span[2]]) for span in chain}
    groups: list[list[_Span]] = []
    for span in chain:
        joined, apart = [span], []
        for group in groups:
            theirs = (reach for other in group for reach in reaches[other])
            if any(reach.meets(own) for reach in theirs for own in reaches[span]):
                joined += group
            else:
                apart.append(group)
        groups = [*apart, joined]
    return groups
