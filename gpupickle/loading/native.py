"""Load a file of ours."""

import io
import operator
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.arrays.allocate import SMALL, allocate_each
from gpupickle.arrays.library import Held, Library
from gpupickle.errors import DamagedFileError, GPUPickleError, LoadError, warn
from gpupickle.files.progress import progress_bar
from gpupickle.files.source import Source
from gpupickle.format import table
from gpupickle.format.framing import ALIGNMENT
from gpupickle.format.index import Entry, Global, Index, View
from gpupickle.format.reader import Reader
from gpupickle.format.strides import Array, extent, numpy_dtype
from gpupickle.objects.find_arrays import named_arrays
from gpupickle.objects.gc_pause import collector_paused
from gpupickle.objects.recipes import Bound
from gpupickle.unpickling.options import Policy
from gpupickle.unpickling.safe_loop import machine_for
from gpupickle.unpickling.session import Session

_SLOT = "memo slot"  # a module name that no real module has
_SEEDING = b"".join(
    b"c%s\n%d\n" % (_SLOT.encode(), slot) + pickle.MEMOIZE + pickle.POP
    for slot in range(table.SLOTS)
)
_PROTO = pickle.PROTO + b"\x05"


def load_native(source: Source, session: Session) -> Any:
    """Read and check the whole file, and only then run its graph."""
    with collector_paused():
        reader = Reader(source)
    index = reader.index
    session.findings.writer.update(index.writer)
    session.found("checksums", "xxh3")
    places = [session.locate(library, device) for _, library, device in index.payloads]
    blocks = _read_blocks(reader, places, session.policy) if session.policy.values else None
    if blocks is None and session.policy.verifies:
        with progress_bar(session.policy.progress, "Checking", reader.header.total) as progress:
            reader.read_payloads(progress=progress)
    graph = reader.finish(compare_table=session.policy.inert)
    if reader.damaged:
        raise _damage(reader, graph)
    if blocks is None:
        return run_graph(graph, index, session, lambda view: placeholder(view, index))

    def array(view: View) -> Any:
        library, device = places[view.payload]
        return library.view(blocks[view.payload], view.layout, view.offset, device)

    return run_graph(graph, index, session, array)


def _read_blocks(reader: Reader, places: list[tuple[Library, str]], policy: Policy) -> list[Any]:
    sizes = [payload.nbytes for payload in reader.index.payloads]
    streams = {place: place[0].streams_to(place[1]) for place in set(places)}
    if policy.mmap and not any(streams.values()) and (mapped := _map(reader)) is not None:
        spans = zip(places, reader.offsets(), sizes, strict=True)
        return [library.adopt(mapped[start : start + n]) for (library, _), start, n in spans]

    large = [n for n, place in enumerate(places) if sizes[n] >= SMALL and not streams[place]]
    hosts = dict(zip(large, allocate_each([sizes[number] for number in large]), strict=True))
    in_place = {number: host.data for number, host in hosts.items()}
    blocks = [
        library.adopt(hosts[number]) if number in hosts else library.empty(sizes[number], device)
        for number, (library, device) in enumerate(places)
    ]
    for library, device in streams:
        library.synchronize(device)

    def store(payload: int, start: int, address: int, nbytes: int) -> None:
        places[payload][0].write(blocks[payload], start, address, nbytes)

    with progress_bar(policy.progress, "Loading", sum(sizes)) as progress:
        reader.read_payloads(store, in_place, progress)
    return blocks


def _map(reader: Reader) -> Array | None:
    mapped = None if reader.start % ALIGNMENT else reader.source.map()
    if mapped is None:
        warn(f"{reader.source.name} was read into memory: mmap needs a local, uncompressed file")
        return None
    reader.check_lead_ins(memoryview(mapped))
    return np.frombuffer(mapped, np.uint8)


class Unread(Held):
    """An array whose values were not asked for. `entry` says where in the file they are."""

    entry: View | None = None

    def __array_finalize__(self, source: Any) -> None:
        super().__array_finalize__(source)
        self.entry = getattr(source, "entry", None)


def placeholder(view: View, index: Index) -> Unread:
    zero = np.zeros((), numpy_dtype(view.layout.dtype))
    array: Any = np.broadcast_to(zero, view.layout.shape).view(Unread)
    _, array.library, array.device = index.payloads[view.payload]
    array.entry = view
    return array  # type: ignore[no-any-return]


def _damage(reader: Reader, graph: bytes) -> DamagedFileError:
    """Name the arrays that lie in the pieces that failed, by a load that runs nothing."""

    def is_damaged(view: View | None) -> bool:
        if view is None:
            return False
        low, high, _, _ = extent(view.layout)
        return any(
            view.payload == payload and view.offset + low < stop and view.offset + high > start
            for payload, start, stop in reader.damaged
        )

    try:
        with Session(Policy(inert=True)) as session:
            session.turns = session.policy.limits.turns()
            obj = run_graph(graph, reader.index, session, lambda v: placeholder(v, reader.index))
        arrays = named_arrays(obj).items()
        names = [name for name, array in arrays if is_damaged(getattr(array, "entry", None))]
    except GPUPickleError:
        names = []
    return DamagedFileError.in_arrays(names, f"payload {reader.damaged[0][0]}")


@collector_paused()
def run_graph(
    graph: bytes,
    index: Index,
    session: Session,
    array: Callable[[View], Any],
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """Build the table, with `array` for each of its arrays, and run the graph over it."""
    policy = session.policy
    persistent_load = persistent_load or policy.persistent_load

    def value(entry: Entry) -> Any:
        if isinstance(entry, View):
            return array(entry)
        if isinstance(entry, Global):
            return session.find_class(*entry)
        return entry if policy.inert else session.placement.of_text(entry) or entry

    def pick(bound: tuple[Any, ...], _: int) -> Any:
        return session.bind(Bound(*bound))

    slots: list[Any] = [None] * table.SLOTS
    slots[table.ENTRY] = session.vouch(operator.getitem, "_operator.getitem")
    slots[table.PICK] = session.vouch(pick)
    try:
        slots[table.TABLE] = list(map(value, index.entries))
    except (TypeError, ValueError, RuntimeError) as error:
        raise LoadError(f"an array cannot be made here: {error}") from error

    is_plain = session.runs_code and not (
        index.relayed or session.lacking or policy.missing == "stub"
    )
    source = Source.of(_PROTO + graph + pickle.STOP)
    machine = machine_for(source, session, persistent_load, repairs=not is_plain, placed=True)
    machine.memo = dict(enumerate(slots))
    if not is_plain:
        return machine.load()
    try:
        with machine.running():
            return _FastUnpickler(graph, slots, session, persistent_load).load()
    except (GPUPickleError, MemoryError):
        raise
    except Exception as error:
        machine.load()  # to fail again, but with every missing name, or with the place
        raise LoadError(f"rebuilding the object failed: {error!r}") from error


class _FastUnpickler(pickle.Unpickler):
    def __init__(
        self,
        graph: bytes,
        slots: list[Any],
        session: Session,
        persistent_load: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(io.BytesIO(b"".join((_PROTO, _SEEDING, graph, pickle.STOP))))
        self._slots = slots
        self._session = session
        if persistent_load:
            self.persistent_load = persistent_load  # type: ignore[method-assign]

    def find_class(self, module: str, qualname: str) -> Any:
        if module == _SLOT:
            return self._slots[int(qualname)]
        found = self._session.find_class(module, qualname)
        if self._session.lacking:
            raise ImportError(f"{module}.{qualname}")
        return found
