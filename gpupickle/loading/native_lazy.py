"""Load a file of ours without reading its arrays."""

import contextlib
import ctypes
from typing import Any

from gpupickle.arrays.file_memory import Check
from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.library import normalize
from gpupickle.arrays.memory import Memory
from gpupickle.arrays.record import Record
from gpupickle.errors import DamagedFileError, GPUPickleError
from gpupickle.format.framing import Checksum
from gpupickle.format.index import View
from gpupickle.format.reader import Reader
from gpupickle.loading.lazy import LazyBytes, damage_error
from gpupickle.loading.native import run_graph
from gpupickle.objects.arrays import named_arrays
from gpupickle.unpickling.session import Session


def leave_arrays(reader: Reader, session: Session) -> Any:
    """Run the graph over lazy arrays, which are checked when they are read."""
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


def damage_in(reader: Reader, graph: bytes, spans: list[tuple[int, int]]) -> DamagedFileError:
    """Name the arrays that lie in the pieces that failed, by a load that runs nothing."""
    memory, arrays = _Unread(), {}
    with contextlib.suppress(GPUPickleError), Session.lazy() as session:
        arrays = named_arrays(_run_lazily(reader, graph, session, memory))
    return damage_error(arrays, [(memory, *span) for span in spans])
