"""Load a file of ours."""

import bisect
import ctypes
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpupickle.arrays.allocate import SMALL, allocate_each, parts_to_fill
from gpupickle.arrays.library import Library
from gpupickle.arrays.memory import address_of, bytes_at
from gpupickle.errors import LoadError
from gpupickle.files.source import Source
from gpupickle.format import table
from gpupickle.format.framing import ALIGNMENT, split_annex
from gpupickle.format.index import Entry, Global, Index, View
from gpupickle.format.reader import InPlace, Reader, Store
from gpupickle.format.strides import Array, Layout
from gpupickle.format.workers import progress_bar
from gpupickle.imports import import_ours, ours
from gpupickle.objects.recipes import DeviceText, DeviceValue
from gpupickle.patching import gc_paused
from gpupickle.registry import TWINS_IN
from gpupickle.unpickling.c_graph import run_in_c, source_of
from gpupickle.unpickling.options import LoadOptions
from gpupickle.unpickling.session import Session
from gpupickle.unpickling.upgrades import Upgrader


def load_native(source: Source, session: Session) -> Any:
    """Read and check the whole file, and only then run its graph."""
    reader = _new_reader(source)
    index = reader.index
    session.found("checksums", "xxh3")
    if session.is_lazy:
        return ours("loading.native_lazy.leave_arrays")(reader, session)
    payloads: Any = reader
    options = session.options
    if casting := session.placer.casting:
        payloads = _CastReader(reader, casting)
        index = payloads.index
        options = options._replace(mmap=options.mmap and not payloads.stored)
    array = read_arrays(payloads, session.placer.locate_all(index), options)
    graph = reader.finish()
    if damaged := reader.damaged():
        raise ours("loading.native_lazy.damage_in")(reader, graph, damaged)
    obj = run_graph(graph, index, session, array)
    if reader.example is not None:
        session.findings.examples.append((obj, reader.example))
    return obj


@gc_paused
def _new_reader(source: Source) -> Reader:
    return Reader(source)


@gc_paused
def run_graph(
    graph: bytes,
    index: Index,
    session: Session,
    array: Callable[[View], Any],
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """Build the table, with `array` for each of its arrays, and run the graph over it."""
    session.findings.versions.update(index.versions)

    def value(entry: Entry) -> Any:
        if isinstance(entry, View):
            return array(entry)
        if isinstance(entry, Global):  # which an annex may hold
            return entry
        if session.is_lazy:
            return DeviceText(entry)
        if (target := session.placer.placement.of_text(entry)) is None:
            session.follower.unsettled.append(entry)
        return target or entry

    try:
        values = list(map(value, index.entries))
    except (TypeError, ValueError, RuntimeError) as error:
        raise LoadError(f"an array cannot be made here: {error}") from error
    session.placer.table_types.update(map(type, values))
    while (parts := split_annex(graph))[0] is not None:
        data, graph = parts
        if session.runs_code or session.is_lazy:  # safe mode does not even read it
            run = functools.partial(_run_over, index, None)
            import_ours("stored_code.annex").add_annex(session, data, values, run)
    persistent_load = persistent_load or session.options.persistent_load
    return _run_over(index, persistent_load, graph, values, session)


def _run_over(
    index: Index, persistent_load: Any, graph: bytes, values: list[Any], session: Session
) -> Any:
    """Run a graph over a table whose names have yet to be looked up."""
    names, placer, upgrader = session.names, session.placer, session.local(Upgrader)

    def pick(fields: tuple[Any, ...], _: int) -> Any:
        return placer.bind(DeviceValue(*fields))

    def make_loop() -> Any:
        loop = ours("unpickling.safe.loop_for")(source_of(graph), session, persistent_load, index)
        loop.memo = dict(slots)
        return loop

    slots: dict[int, Any] = dict.fromkeys(range(table.SLOTS))
    slots[table.ENTRY] = names.allow_call(operator.getitem, "_operator.getitem")
    slots[table.PICK] = names.allow_call(pick)
    slots[table.TABLE] = [names.find_class(*x) if type(x) is Global else x for x in values]
    has_stubs = index.has_stubs or names.missing or session.options.missing == "stub"
    # Twins are made of stubs too.
    has_stubs = has_stubs or any(package.encode() in graph for package in TWINS_IN)
    if not index.has_stubs:  # whose states are not those of the writer's versions
        upgrader.writer.update(index.versions.writer)
    if session.runs_code and not (has_stubs or upgrader.is_due(index.versions.writer)):
        return run_in_c(graph, slots, session, persistent_load, make_loop)
    return make_loop().load()


# Read the payloads of a file of ours into the arrays of their libraries.

Target = tuple[Library, str]

_LARGEST_BATCH = 32 << 20


def read_arrays(
    reader: Reader, places: list[Target], options: LoadOptions
) -> Callable[[View], Any]:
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
    reader: Reader, places: list[Target], streams: dict[Target, bool]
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
    reader: Reader, places: list[Target], addresses: dict[int, int], mapped: Array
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
    places: list[Target],
    streams: dict[Target, bool],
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

    in_place = {number: functools.partial(parts_to_fill, host) for number, host in hosts.items()}
    with progress_bar(shows_progress, "Loading", reader.nbytes) as progress:
        reader.read_payloads(store, in_place, progress)
    for batch in batches:
        blocks.update(batch.upload())
    return blocks


class _CastReader:
    """Passes for the reader of the same file with its floating-point arrays cast."""

    def __init__(self, reader: Reader, casting: Any) -> None:
        self._reader, self._casting = reader, casting
        self.index, self.stored = casting.index(reader.index)
        self.sizes = [payload.nbytes for payload in self.index.payloads]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def read_payloads(self, store: Store, in_place: InPlace, progress: Any) -> None:
        def cast(payload: int, start: int, address: int, nbytes: int) -> object:
            if not (stored := self.stored.get(payload)):
                return store(payload, start, address, nbytes)
            data = self._casting.bytes(bytes_at(address, nbytes), stored)
            start = self._casting.scaled(start, stored)
            if payload not in in_place:
                return store(payload, start, address_of(data), len(data))
            for part in in_place[payload](start, len(data)):
                np.copyto(np.asarray(part), data[: len(part)])
                data = data[len(part) :]
            return None

        unchanged = {number: part for number, part in in_place.items() if number not in self.stored}
        self._reader.read_payloads(cast, unchanged, progress)


class _Batch:
    """The small payloads for one device, gathered on the host. Each copy to a GPU has to wait."""

    def __init__(self, place: Target, places: list[Target], sizes: list[int]) -> None:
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
