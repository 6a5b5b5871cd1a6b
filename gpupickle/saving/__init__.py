"""`dump`, `dump_async`, `dumps` and `Pickler`."""

import functools
import io
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any, cast

import cloudpickle

from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.record import Record
from gpupickle.errors import OptionError, warn
from gpupickle.files import compression
from gpupickle.files.compression import Compress
from gpupickle.files.open import File, StorageOptions, is_url, locate, write_file
from gpupickle.files.progress import progress_bar
from gpupickle.format.framing import with_example
from gpupickle.format.index import Entry, Global, Index
from gpupickle.format.writer import Fetch, Writer
from gpupickle.objects.gc_pause import gc_paused
from gpupickle.objects.recipes import Name
from gpupickle.objects.unwrap import unwrap as without_wrappers
from gpupickle.saving.background import Pending, write_in_turn
from gpupickle.saving.builder import Graph, Hooks
from gpupickle.saving.by_value import name_of
from gpupickle.saving.example import record
from gpupickle.saving.named import versions_of
from gpupickle.saving.pickler import pickle_graph
from gpupickle.saving.plain import BufferCallback, PlainWriter, pickle_plainly
from gpupickle.saving.reducer import PROTOCOL
from gpupickle.saving.sharded import save_gathered
from gpupickle.saving.suffixes import check_suffix


def dump(
    obj: Any,
    file: File,
    protocol: int | None = None,
    *,
    compress: Compress = None,
    fsync: bool | None = None,
    by_value: bool = True,
    unwrap: bool = False,
    gather: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
    example: Any = None,
    fix_imports: bool = True,
    buffer_callback: BufferCallback | None = None,
) -> None:
    """Save `obj` as a pickle that loads on any machine, with or without a GPU.

    :param file: a path, an fsspec URL or a binary file. A path is replaced atomically.
    :param protocol: None, -1 or 5 for our own format. A lower one gives an ordinary pickle.
    :param compress: "zstd", "lz4", "gzip", "zlib", "bz2", "xz" or "lzma". True or a level is zlib.
    :param fsync: whether to wait for the disk. None waits only when a file is replaced.
    :param by_value: store the code of lambdas and of classes from ``__main__``, with a warning.
        False stores names only.
    :param unwrap: save ``unwrap(obj)``.
    :param gather: for sharded torch tensors. Call it on every rank; rank 0 writes the file.
    :param progress: show a progress bar.
    :param storage_options: for fsspec, when `file` is a URL.
    :param example: an `Example`, or an input for ``predict`` or else for a call of `obj`. The call
        is made now, and stored with its outputs for `check`.
    :param buffer_callback: as for ``pickle.dump``, and so is `fix_imports`. With a callback the
        file is an ordinary pickle.
    """
    pickle_with = _choose_pickler(protocol, fix_imports, buffer_callback)
    if unwrap:
        obj = without_wrappers(obj)

    def take_apart() -> Graph:
        recorded = record(obj, example, dumps)
        graph = _warning_of_code(pickle_with(obj, Hooks(by_value=by_value)))
        graph.opcodes = with_example(recorded, graph.opcodes)
        return graph

    def write(graph: Graph) -> None:
        write_graph(graph, file, compress, fsync, progress, storage_options)

    if isinstance(path := file.file if isinstance(file, Pending) else file, str | os.PathLike):
        check_suffix(path, compression.codec_for(compress))
    if (gather or example is not None) and pickle_with is not pickle_graph:
        raise OptionError(
            "gather and example need our own format: leave protocol and buffer_callback out"
        )
    if gather:
        save_gathered(take_apart, write)
    else:
        write(take_apart())


def dump_async(obj: Any, file: File, **options: Any) -> Future[None]:
    """Capture `obj` as it is now, and write the file that `dump` would in the background.

    The call first waits for the last background save, and returns once the arrays have been
    copied to the host. An object that cannot be saved raises here; a failure to write goes to the
    future. The program waits for the save before it exits, and its exit status is not 0 if the
    save failed and the future was never asked.

    :param file: as for `dump`. Leave an open file alone until the future is done.
    :param options: those of `dump`, apart from ``gather``.
    """
    if options.get("gather"):
        raise OptionError(
            "dump_async cannot take gather=True, "
            "since every rank must learn how the save ended: use dump"
        )
    if isinstance(file, str | os.PathLike) and not is_url(file):
        file = os.path.join(os.getcwd(), locate(file).path)  # the program may change its folder
    save = Pending(file)
    dump(obj, cast(File, save), **options)
    return save


def dumps(
    obj: Any,
    protocol: int | None = None,
    *,
    compress: Compress = None,
    by_value: bool = True,
    unwrap: bool = False,
    progress: bool = False,
    example: Any = None,
    fix_imports: bool = True,
    buffer_callback: BufferCallback | None = None,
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
        fix_imports=fix_imports,
        buffer_callback=buffer_callback,
    )
    return buffer.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`dump` as a class, used and subclassed like `pickle.Pickler`.

    A subclass's ``reducer_override``, ``persistent_id`` and ``dispatch_table`` are asked before
    the registry. Each call of `dump` writes a whole file that shares nothing with the last.
    """

    dispatch_table: Any = None

    def __init__(
        self,
        file: IO[bytes],
        protocol: int | None = None,
        buffer_callback: BufferCallback | None = None,
        *,
        by_value: bool = True,
        fix_imports: bool = True,
    ):
        self._pickle_with = _choose_pickler(protocol, fix_imports, buffer_callback)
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
        write_graph(_warning_of_code(self._pickle_with(obj, hooks)), self._file)


def write_graph(
    graph: Graph,
    file: File,
    compress: Compress = None,
    fsync: bool | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a graph and its arrays as a file. Every save comes through here."""
    codec = compression.compressor(compress)
    index, packing = index_of(graph)
    packing.synchronize()
    # `write` may outlive this call, and the graph holds the live arrays.
    opcodes, is_plain = graph.opcodes, graph.is_plain

    @gc_paused
    def new_writer(fetch: Fetch, ordered: bool) -> PlainWriter | Writer:
        return PlainWriter(opcodes) if is_plain else Writer(index, opcodes, fetch, ordered=ordered)

    def write(file: File, fetch: Fetch, ordered: bool) -> None:
        writer = new_writer(fetch, ordered)

        def fill(sink: Any) -> None:
            with progress_bar(progress, "Saving", writer.total) as bar:
                if codec is not None:
                    stream = compression.Compressing(sink, codec)
                    writer.write(stream, bar)
                    stream.finish()
                else:
                    writer.write(sink, bar)

        write_file(file, fill, fsync, storage_options)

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
    return Index(packing.payloads, entries, versions_of(graph), graph.has_stand_ins), packing


def _warning_of_code(graph: Graph) -> Graph:
    """Return the graph, with a warning if it stores code that the caller did not ask it to."""
    if graph.code:
        first, *others = graph.code
        more = f", and {len(others)} more," if others else ""
        warn(
            f"the code of {'.'.join(name_of(first))} (at {graph.code_path})"
            f"{more} was stored in the file, and runs only on this version of Python. Move it "
            "into a module that the loading program can import, or pass by_value=False to "
            "store names only"
        )
    return graph


def _choose_pickler(
    protocol: int | None, fix_imports: bool, buffer_callback: BufferCallback | None
) -> Callable[[Any, Hooks], Graph]:
    """The function that takes an object apart: for our own format, or as an ordinary pickle."""
    if not (protocol is None or (isinstance(protocol, int) and protocol <= PROTOCOL)):
        raise OptionError(f"protocol must be None or a whole number up to 5, not {protocol!r}")
    number = PROTOCOL if protocol is None or protocol < 0 else int(protocol)
    if buffer_callback is None and number == PROTOCOL:
        return pickle_graph
    if buffer_callback is not None and number < PROTOCOL:
        raise OptionError("buffer_callback needs protocol 5")
    return functools.partial(
        pickle_plainly, protocol=number, fix_imports=fix_imports, buffer_callback=buffer_callback
    )
