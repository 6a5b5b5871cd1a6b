"""`dump`, `dumps` and `Pickler`."""

import io
from collections.abc import Sequence
from typing import IO, Any

import cloudpickle

from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.record import Record
from gpupickle.errors import OptionError, warn
from gpupickle.files import compression
from gpupickle.files.open import File, StorageOptions, open_sink
from gpupickle.files.progress import progress_bar
from gpupickle.format.framing import with_example
from gpupickle.format.index import Entry, Global, Index
from gpupickle.format.writer import Fetch, Writer
from gpupickle.objects.gc_pause import gc_paused
from gpupickle.objects.recipes import Name
from gpupickle.objects.unwrap import unwrap as without_wrappers
from gpupickle.saving.example import record
from gpupickle.saving.named import versions_of
from gpupickle.saving.pending import write_in_turn
from gpupickle.saving.pickler import Graph, Hooks, pickle_graph
from gpupickle.saving.reducer import PROTOCOL
from gpupickle.saving.sharded import save_gathered


def dump(
    obj: Any,
    file: File,
    protocol: int | None = None,
    *,
    compress: str | None = None,
    fsync: bool | None = None,
    by_value: bool = True,
    unwrap: bool = False,
    gather: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
    example: Any = None,
) -> None:
    """Save `obj` as a pickle that loads on any machine, with or without a GPU.

    :param file: a path, an fsspec URL or a binary file. A path is replaced atomically.
    :param protocol: None, -1 or 5, which all mean 5.
    :param compress: "zstd", "lz4", "gzip", "zlib", "bz2", "xz" or "lzma".
    :param fsync: whether to wait for the disk. None waits only when a file is replaced.
    :param by_value: store the code of lambdas and of classes from ``__main__``, with a warning.
        False stores names only.
    :param unwrap: save ``unwrap(obj)``.
    :param gather: for sharded torch tensors. Call it on every rank; rank 0 writes the file.
    :param progress: show a progress bar.
    :param storage_options: for fsspec, when `file` is a URL.
    :param example: an `Example`, or an input for ``predict`` or else for a call of `obj`. The call
        is made now, and stored with its outputs for `check`.
    """
    _check_protocol(protocol)
    if unwrap:
        obj = without_wrappers(obj)

    def take_apart() -> Graph:
        recorded = record(obj, example, dumps)
        graph = _take_apart(obj, Hooks(by_value=by_value))
        graph.opcodes = with_example(recorded, graph.opcodes)
        return graph

    def write(graph: Graph) -> None:
        write_graph(graph, file, compress, fsync, progress, storage_options)

    if gather:
        save_gathered(take_apart, write)
    else:
        write(take_apart())


def dumps(
    obj: Any,
    protocol: int | None = None,
    *,
    compress: str | None = None,
    by_value: bool = True,
    unwrap: bool = False,
    progress: bool = False,
    example: Any = None,
) -> bytes:
    """Return the bytes that `dump` would write."""
    buffer = io.BytesIO()
    dump(
        obj,
        buffer,
        protocol,
        compress=compress,
        by_value=by_value,
        unwrap=unwrap,
        progress=progress,
        example=example,
    )
    return buffer.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`dump` as a class, used and subclassed like `pickle.Pickler`.

    A subclass's ``reducer_override``, ``persistent_id`` and ``dispatch_table`` are asked before
    the registry. Each call of `dump` writes a whole file that shares nothing with the last.
    """

    dispatch_table: Any = None

    def __init__(self, file: IO[bytes], protocol: int | None = None, *, by_value: bool = True):
        _check_protocol(protocol)
        super().__init__(file, PROTOCOL)
        self._file = file
        self._by_value = by_value

    def reducer_override(self, obj: Any) -> Any:
        """Return a reduce tuple for `obj`, or NotImplemented to leave it to gpupickle."""
        return NotImplemented

    def dump(self, obj: Any) -> None:
        """Write `obj` to the file."""
        persistent_id = getattr(self, "persistent_id", None)
        hooks = Hooks(self.reducer_override, persistent_id, self.dispatch_table, self._by_value)
        write_graph(_take_apart(obj, hooks), self._file)


def _take_apart(obj: Any, hooks: Hooks) -> Graph:
    graph = pickle_graph(obj, hooks)
    if graph.code:
        _warn_of_code(graph)
    return graph


def write_graph(
    graph: Graph,
    file: File,
    compress: str | None = None,
    fsync: bool | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a graph and its arrays as a file. Every save comes through here."""
    codec = None if compress is None else compression.compressor(compress)
    with gc_paused():
        index, packing = index_of(graph)
    packing.synchronize()
    opcodes = graph.opcodes  # `write` may outlive this call, and the graph holds the live arrays

    def write(file: File, fetches: Sequence[Fetch], ordered: bool) -> None:
        with gc_paused():
            writer = Writer(index, opcodes, fetches, ordered=ordered)
        with (
            open_sink(file, fsync, storage_options) as sink,
            progress_bar(progress, "Saving", writer.total) as bar,
        ):
            if codec is not None:
                stream = compression.Compressing(sink, codec)
                writer.write(stream, bar)
                stream.finish()
            else:
                writer.write(sink, bar)

    write_in_turn(file, packing, write)


def index_of(graph: Graph) -> tuple[Index, Packing]:
    """Lay out a graph's arrays, now that all their sharing is known."""
    packing = Packing([entry for entry in graph.entries if type(entry) is Record])
    views = (packing.views[number] for number in range(len(packing.views)))
    entries: list[Entry] = [
        next(views)
        if isinstance(entry, Record)
        else Global(entry.module, entry.qualname)
        if isinstance(entry, Name)
        else str(entry)
        for entry in graph.entries
    ]
    return Index(packing.payloads, entries, versions_of(graph), graph.has_stand_ins), packing


def _warn_of_code(graph: Graph) -> None:
    first, *others = graph.code
    more = f", and {len(others)} more," if others else ""
    warn(
        f"the code of {first.__module__}.{first.__qualname__} (at {graph.code_path})"
        f"{more} was stored in the file, and runs only on this version of Python. Move it into "
        "a module that the loading program can import, or pass by_value=False to store names only"
    )


def _check_protocol(protocol: int | None) -> None:
    if protocol not in (None, -1, PROTOCOL):
        raise OptionError(f"protocol must be None, -1 or 5, which all mean 5; not {protocol!r}")
