"""Read the payloads of a file of ours into the arrays of their libraries."""

import bisect
import ctypes
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpupickle.arrays.allocate import SMALL, allocate_each
from gpupickle.arrays.library import Library
from gpupickle.arrays.memory import address_of
from gpupickle.format.framing import ALIGNMENT
from gpupickle.format.index import View
from gpupickle.format.reader import Reader
from gpupickle.format.strides import Array, Layout
from gpupickle.format.workers import progress_bar
from gpupickle.objects.gc_pause import gc_paused
from gpupickle.unpickling.options import LoadOptions

Place = tuple[Library, str]

_LARGEST_BATCH = 32 << 20


def read_arrays(reader: Reader, places: list[Place], options: LoadOptions) -> Callable[[View], Any]:
    """Read the payloads, and return the function that gives the array for a view of one."""
    streams = {place: place[0].streams_to(place[1]) for place in set(places)}
    whole, addresses = _small_arrays(reader, places, streams)
    wants_map = options.mmap and not any(streams.values())
    if wants_map and (mapped := reader.source.map_or_warn(not reader.start % ALIGNMENT)):
        reader.check_lead_ins(mapped)
        blocks = _mapped_blocks(reader, places, addresses, np.frombuffer(mapped, np.uint8))
    else:
        blocks = _read_blocks(reader, places, streams, addresses, options.progress)

    def array(view: View) -> Any:
        if view.payload in whole:
            return whole[view.payload]
        library, device = places[view.payload]
        return library.view(blocks[view.payload], view.layout, view.offset, device)

    return array


@gc_paused
def _small_arrays(
    reader: Reader, places: list[Place], streams: dict[Place, bool]
) -> tuple[dict[int, Any], dict[int, int]]:
    """Make the small host arrays that have a payload to themselves, and so need no block.

    Returns them, and the addresses to fill, by payload.
    """
    layouts: dict[int, Layout | None] = {}
    for entry in reader.index.entries:
        if type(entry) is View:
            is_alone = not (entry.offset or entry.payload in layouts)
            layouts[entry.payload] = entry.layout if is_alone else None
    kinds = defaultdict(list)
    for payload, layout in layouts.items():
        kinds[places[payload], layout, reader.sizes[payload]].append(payload)
    arrays: dict[int, Any] = {}
    addresses: dict[int, int] = {}
    for (place, layout, nbytes), payloads in kinds.items():
        if layout and nbytes < SMALL and not streams[place]:
            made = place[0].empty_arrays(layout, nbytes, len(payloads))
            arrays.update(zip(payloads, made[0], strict=False))
            addresses.update(zip(payloads, made[1], strict=False))
    return arrays, addresses


def _mapped_blocks(
    reader: Reader, places: list[Place], addresses: dict[int, int], mapped: Array
) -> dict[int, Any]:
    """Lay a block over each payload, or copy it to its host address if it has one."""
    blocks, first = {}, address_of(mapped)
    for number, (start, nbytes) in enumerate(zip(reader.offsets(), reader.sizes, strict=True)):
        if number in addresses:
            ctypes.memmove(addresses[number], first + start, nbytes)
        else:
            blocks[number] = places[number][0].adopt(mapped[start : start + nbytes])
    return blocks


def _read_blocks(
    reader: Reader,
    places: list[Place],
    streams: dict[Place, bool],
    addresses: dict[int, int],
    shows_progress: bool,
) -> dict[int, Any]:
    """Read each payload into a new block, or to its host address if it has one."""
    sizes = reader.sizes
    large = [n for n, place in enumerate(places) if sizes[n] >= SMALL and not streams[place]]
    hosts = dict(zip(large, allocate_each([sizes[number] for number in large]), strict=True))
    batches = [_Batch(place, places, sizes) for place in streams if streams[place]]
    for batch in batches:
        addresses = addresses | batch.addresses
    blocks = {}
    for number, (library, device) in enumerate(places):
        if number in hosts:
            blocks[number] = library.adopt(hosts[number])
        elif number not in addresses:
            blocks[number] = library.empty(sizes[number], device)
    for library, device in streams:
        library.synchronize(device)

    def store(payload: int, start: int, address: int, nbytes: int) -> None:
        if payload in addresses:
            ctypes.memmove(addresses[payload] + start, address, nbytes)
        else:
            places[payload][0].write(blocks[payload], start, address, nbytes)

    in_place = {number: host.data for number, host in hosts.items()}
    with progress_bar(shows_progress, "Loading", sum(sizes)) as progress:
        reader.read_payloads(store, in_place, progress)
    for batch in batches:
        blocks.update(batch.upload())
    return blocks


class _Batch:
    """The small payloads for one device, gathered on the host. Each copy to a GPU has to wait."""

    def __init__(self, place: Place, places: list[Place], sizes: list[int]) -> None:
        small = [n for n, each in enumerate(places) if each == place and 0 < sizes[n] < SMALL]
        starts = [0, *itertools.accumulate(sizes[number] for number in small)]
        small = small[: bisect.bisect_right(starts, _LARGEST_BATCH) - 1]
        self._place = place
        self._sizes = [sizes[number] for number in small]
        self._host = np.empty(starts[len(small)], np.uint8)
        first = address_of(self._host)
        self.addresses = {number: first + at for number, at in zip(small, starts, strict=False)}

    def upload(self) -> Iterable[tuple[int, Any]]:
        """Send them all at once, and return a block of its own for each."""
        if not self._sizes:
            return ()
        library, device = self._place
        whole = library.empty(self._host.nbytes, device)
        library.synchronize(device)
        library.write(whole, 0, address_of(self._host), self._host.nbytes)
        blocks = library.split(whole, self._sizes, device)
        library.synchronize(device)
        return zip(self.addresses, blocks, strict=True)
