"""Write a graph and its arrays as a file."""

import dataclasses
import pickle
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.record import Record
from gpupickle.files import compression
from gpupickle.files.atomic import write_file
from gpupickle.files.disk import write_all
from gpupickle.files.open import File
from gpupickle.format.framing import PIECE
from gpupickle.format.index import Entry, Global, Index
from gpupickle.format.workers import Progress, progress_bar
from gpupickle.format.writer import Fetch, Writer
from gpupickle.imports import package_of
from gpupickle.objects.recipes import Name
from gpupickle.objects.stubs import is_stub
from gpupickle.patching import gc_paused
from gpupickle.registry import rule_for
from gpupickle.saving.background import Pending, write_in_turn
from gpupickle.saving.builder import Graph
from gpupickle.saving.options import SaveOptions
from gpupickle.version import __version__
from gpupickle.versions import Versions

_DEFAULTS = SaveOptions()


def write_graph(graph: Graph, file: File | Pending, options: SaveOptions = _DEFAULTS) -> None:
    """Write a graph and its arrays as a file. Every save comes through here."""
    codec = compression.compressor(options.compress)
    index, packing = index_of(graph)
    packing.synchronize()
    # `write` may outlive this call, and the graph holds the live arrays.
    opcodes, is_plain = graph.opcodes, graph.is_plain

    @gc_paused
    def new_writer(fetch: Fetch, ordered: bool) -> _PlainWriter | Writer:
        return _PlainWriter(opcodes) if is_plain else Writer(index, opcodes, fetch, ordered=ordered)

    def write(file: File, fetch: Fetch, ordered: bool) -> None:
        writer = new_writer(fetch, ordered)

        def fill(sink: Any) -> None:
            with progress_bar(options.progress, "Saving", writer.total) as bar:
                if codec is not None:
                    stream = compression.Compressing(sink, codec)
                    writer.write(stream, bar)
                    stream.finish()
                else:
                    writer.write(sink, bar)

        write_file(file, fill, options.fsync, options.storage_options)

    write_in_turn(file, packing, write)


@gc_paused
def index_of(graph: Graph) -> tuple[Index, Packing]:
    """Lay out a graph's arrays, now that all their sharing is known."""
    packing = Packing([entry for entry in graph.entries if type(entry) is Record])
    views = iter(packing.views)
    entries: list[Entry] = [
        next(views)
        if type(entry) is Record
        else Global(entry.module, entry.qualname)
        if isinstance(entry, Name)
        else str(entry)
        for entry in graph.entries
    ]
    return Index(packing.payloads, entries, _versions_of(graph), graph.has_stubs), packing


def _versions_of(graph: Graph) -> Versions:
    """The versions to record. What was read from another file keeps those of that file."""
    if graph.inherited:
        writer = {**graph.inherited.writer, "gpupickle": __version__}
        writer.pop("pickle protocol", None)
        return dataclasses.replace(graph.inherited, writer=writer)
    named = {id(obj): obj for obj in (*graph.classes, *graph.named) if not is_stub(obj)}
    modules = {"numpy"}.union(*map(_modules_of, named.values()))
    return Versions.of(modules, set().union(*map(_modules_of, filter(_has_state, graph.classes))))


def _has_state(cls: type) -> bool:
    """Whether a class's objects are stored as their library has them. Arrays are not."""
    return not (package_of(cls) in ("numpy", "ml_dtypes") or rule_for(cls).accessor)


def _modules_of(obj: Any) -> Iterator[str]:
    if type(obj) is str:  # of a module that stored code imports
        yield obj
    elif isinstance(obj, type):
        yield from (str(base.__module__) for base in obj.__mro__)
    elif isinstance(obj, ModuleType):
        yield obj.__name__
    elif isinstance(module := getattr(obj, "__module__", None), str):
        yield module
    elif type(obj).__name__ == "ufunc":  # which does not say where it is from
        yield pickle.whichmodule(obj, obj.__name__)  # type: ignore[attr-defined]


class _PlainWriter:
    """Writes an ordinary pickle, as `Writer` does a file of ours."""

    def __init__(self, data: bytes) -> None:
        self.total = len(data)
        self._data = memoryview(data)

    def write(self, file: Any, progress: Progress | None = None) -> None:
        for start in range(0, self.total, PIECE):
            write_all(file, piece := self._data[start : start + PIECE])
            if progress:
                progress(len(piece))
