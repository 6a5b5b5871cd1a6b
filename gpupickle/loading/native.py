"""Load a file of ours."""

import contextlib
import ctypes
import operator
import pickle
from collections.abc import Callable
from typing import Any

from gpupickle.arrays.devices import normalize
from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.memory import Memory
from gpupickle.arrays.record import Record
from gpupickle.errors import DamagedFileError, GPUPickleError, LoadError
from gpupickle.files.source import Source
from gpupickle.format import table
from gpupickle.format.framing import Checksum
from gpupickle.format.index import Entry, Global, Index, View
from gpupickle.format.reader import Reader
from gpupickle.loading.blocks import read_arrays
from gpupickle.objects.find_arrays import named_arrays
from gpupickle.objects.gc_pause import gc_paused
from gpupickle.objects.recipes import DeviceText, DeviceValue
from gpupickle.unpickling.c_route import run_in_c
from gpupickle.unpickling.safe_loop import loop_for
from gpupickle.unpickling.session import Session


def load_native(source: Source, session: Session) -> Any:
    """Read and check the whole file, and only then run its graph."""
    reader = _new_reader(source)
    index = reader.index
    session.findings.versions.update(index.versions)
    session.found("checksums", "xxh3")
    if session.is_lazy:
        return _leave_arrays(reader, session)
    places = session.placer.locate_all(index)
    array = read_arrays(reader, places, session.options)
    graph = reader.finish()
    if damaged := reader.damaged():
        raise _damage(reader, graph, damaged)
    return run_graph(graph, index, session, array)


def _leave_arrays(reader: Reader, session: Session) -> Any:
    """Run the graph over lazy arrays, which are checked when they are read."""
    from gpupickle.arrays.file_memory import Check
    from gpupickle.loading.lazy import LazyBytes

    left, first = session.local(LazyBytes), reader.source.position
    holder, start = left.pass_over(reader.source, reader.start + reader.end - first)
    graph = reader.finish(compare_table=True)
    checks = [Check(*each, Checksum) for each in reader.checksums()]
    obj = _run_lazily(reader, graph, session, left.add(holder, checks, start - first))
    if reader.example is not None:
        session.findings.examples.append((obj, reader.example))
    return obj


def _run_lazily(reader: Reader, graph: bytes, session: Session, memory: Memory) -> Any:
    offsets = reader.offsets()

    def array(view: View) -> LazyArray:
        _, library, device = reader.index.payloads[view.payload]
        start = offsets[view.payload] + view.offset
        return LazyArray(Record(view.layout, library, normalize(device), memory, start, None))

    return run_graph(graph, reader.index, session, array)


class _Unread(Memory):
    """A file whose arrays are wanted only for their names."""

    def read(self, start: int, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)


def _damage(reader: Reader, graph: bytes, spans: list[tuple[int, int]]) -> DamagedFileError:
    """Name the arrays that lie in the pieces that failed, by a load that runs nothing."""
    from gpupickle.loading.lazy import damage_error

    memory, arrays = _Unread(), {}
    with contextlib.suppress(GPUPickleError), Session.lazy() as session:
        arrays = named_arrays(_run_lazily(reader, graph, session, memory))
    return damage_error(arrays, [(memory, *span) for span in spans])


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
    names, placer = session.names, session.placer
    persistent_load = persistent_load or session.options.persistent_load

    def value(entry: Entry) -> Any:
        if isinstance(entry, View):
            return array(entry)
        if isinstance(entry, Global):
            return names.find_class(*entry)
        if session.is_lazy:
            return DeviceText(entry)
        if (target := placer.placement.of_text(entry)) is None:
            session.follower.unsettled.append(entry)
        return target or entry

    def pick(fields: tuple[Any, ...], _: int) -> Any:
        return placer.bind(DeviceValue(*fields))

    source = Source.of(b"".join((pickle.PROTO, b"\x05", graph, pickle.STOP)))
    loop = loop_for(source, session, persistent_load, index)
    loop.memo = dict.fromkeys(range(table.SLOTS))
    loop.memo[table.ENTRY] = names.allow_call(operator.getitem, "_operator.getitem")
    loop.memo[table.PICK] = names.allow_call(pick)
    try:
        loop.memo[table.TABLE] = list(map(value, index.entries))
    except (TypeError, ValueError, RuntimeError) as error:
        raise LoadError(f"an array cannot be made here: {error}") from error
    has_stand_ins = index.has_stand_ins or names.missing or session.options.missing == "stub"
    if session.runs_code and not has_stand_ins:
        return run_in_c(loop, graph, persistent_load)
    return loop.load()
