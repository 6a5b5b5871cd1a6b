"""`dump`, `dump_async`, `dumps` and `Pickler`."""

import dataclasses
import functools
import io
import os
from collections.abc import Collection
from concurrent.futures import Future
from types import CodeType
from typing import IO, Any

import cloudpickle

from gpupickle.errors import OptionError, warn
from gpupickle.files.compression import Compress
from gpupickle.files.open import File, StorageOptions, is_url, locate
from gpupickle.format.framing import PROTOCOL, with_example
from gpupickle.objects.unwrap import unwrap as without_wrappers
from gpupickle.saving.background import Pending
from gpupickle.saving.builder import Graph, Hooks
from gpupickle.saving.example import record
from gpupickle.saving.options import BufferCallback, SaveOptions
from gpupickle.saving.pickler import pickle_graph, pickle_plainly
from gpupickle.saving.sharded import save_gathered
from gpupickle.saving.writing import write_graph
from gpupickle.stored_code.own import name_of


def dump(
    obj: Any,
    file: File,
    protocol: int | None = None,
    *,
    compress: Compress = None,
    fsync: bool | None = None,
    by_value: bool = True,
    keep_globals: Collection[str] = (),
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
    :param by_value: :doc:`store your own code <code>` that `obj` reaches. False stores names only.
    :param keep_globals: names of credentials or training data that are to travel with that code.
    :param unwrap: save ``unwrap(obj)``.
    :param gather: for sharded torch tensors. Call it on every rank; rank 0 writes the file.
    :param progress: show a progress bar.
    :param storage_options: for fsspec, when `file` is a URL.
    :param example: an `Example`, or an input for ``predict`` or else for a call of `obj`. The call
        is made now, and stored with its outputs for `check`.
    :param buffer_callback: as for ``pickle.dump``, and so is `fix_imports`. With a callback the
        file is an ordinary pickle.
    """
    options = {name: value for name, value in locals().items() if name not in ("obj", "file")}
    _save(obj, file, SaveOptions(**options))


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
    _save(obj, save := Pending(file), SaveOptions(**options))
    return save


def dumps(obj: Any, protocol: int | None = None, **options: Any) -> bytes:
    """Return the bytes that `dump` would write. The options are its own, apart from ``gather``."""
    if options.get("gather"):
        raise OptionError("dumps cannot take gather=True, since only one rank has the bytes")
    _save(obj, buffer := io.BytesIO(), SaveOptions(protocol=protocol, **options))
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
        keep_globals: Collection[str] = (),
        fix_imports: bool = True,
    ):
        self._options = SaveOptions(
            protocol=protocol,
            buffer_callback=buffer_callback,
            by_value=by_value,
            keep_globals=keep_globals,
            fix_imports=fix_imports,
        )
        super().__init__(file, PROTOCOL)
        self._file = file

    def reducer_override(self, obj: Any) -> Any:
        """Return a reduce tuple for `obj`, or NotImplemented to leave it to gpupickle."""
        return NotImplemented

    def dump(self, obj: Any) -> None:
        """Write `obj` to the file."""
        persistent_id = getattr(self, "persistent_id", None)
        hooks = Hooks(self.reducer_override, persistent_id, self.dispatch_table)
        write_graph(_take_apart(obj, hooks, self._options), self._file)


def _save(obj: Any, file: File | Pending, options: SaveOptions) -> None:
    options.check_name(file.file if isinstance(file, Pending) else file)
    obj = without_wrappers(obj) if options.unwrap else obj

    def take_apart() -> Graph:
        alike = functools.partial(
            dumps, by_value=options.by_value, keep_globals=options.keep_globals
        )
        recorded = record(obj, options.example, alike)
        graph = _take_apart(obj, Hooks(), options)
        graph.opcodes = with_example(recorded, graph.opcodes)
        return graph

    write = functools.partial(write_graph, file=file, options=options)
    if options.gather:
        save_gathered(take_apart, write)
    else:
        write(take_apart())


def _take_apart(obj: Any, hooks: Hooks, options: SaveOptions) -> Graph:
    """Pickle an object, with a warning if some of its code could not be stored as source."""
    hooks = dataclasses.replace(hooks, by_value=options.by_value, keep_globals=options.keep_globals)
    graph = pickle_plainly(obj, hooks, options) if options.is_plain else pickle_graph(obj, hooks)
    if graph.code:
        first, *others = graph.code
        name = first.co_name if type(first) is CodeType else ".".join(name_of(first))
        more = f", and {len(others)} more," if others else ""
        warn(
            f"the code of {name} (at {graph.code_path}){more} was stored in the file as bytecode, "
            "which runs only on this version of Python. Its source is not to be had, or has been "
            "edited since it ran"
        )
    if graph.lost_code:
        warn(
            f"the code of this program's modules could not be stored ({graph.lost_code}), "
            "so the loading program must have them"
        )
    return graph
