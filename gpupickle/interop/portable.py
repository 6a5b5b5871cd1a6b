"""`portable()`: the placement rules, for save and load calls in other people's code.

There are two layers. The functions of pickle, joblib and torch are wrapped, which gives them a
view of the whole object. Beneath them, hooks in torch and CuPy catch the arrays of picklers
that no wrapper can reach, such as a `pickle.load` that was imported by name before the block.
"""

import contextlib
import copyreg
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.arrays.devices import is_host
from gpupickle.errors import SaveError
from gpupickle.files.compression import CODECS, codec_of, decompressed
from gpupickle.files.limits import Limits
from gpupickle.files.open import is_path, open_source
from gpupickle.files.source import Source
from gpupickle.format.framing import begins_ours
from gpupickle.imports import is_importable
from gpupickle.loading import load
from gpupickle.patching import Patcher
from gpupickle.registry import BACKENDS, DEVICE_LIBRARIES, rule_for, user_classes
from gpupickle.saving import write_graph
from gpupickle.saving.pickler import Graph, Hooks, pickle_graph, preview_graph
from gpupickle.unpickling.follow import follow_devices
from gpupickle.unpickling.placement import AUTO, BLOCK_DEVICE, Placement
from gpupickle.unpickling.session import Session, active_session

_EXTENSIONS = {"z": "zlib", "gz": "gzip", "bz2": "bz2", "xz": "xz", "lzma": "lzma", "lz4": "lz4"}


@contextlib.contextmanager
def portable(device: Any = AUTO) -> Iterator[None]:
    """Within this block, and on this thread, plain saves are device-free and plain loads placed.

    That covers ``pickle``, ``joblib`` and ``torch.load``. The file's libraries must be
    installed, and torch's ``weights_only`` is never relaxed.

    :param device: as for `load`. By default, that of the enclosing block.
    """
    Placement(device)  # to refuse a bad one now
    with _PATCHER.block():
        ambient = BLOCK_DEVICE.set(BLOCK_DEVICE.get() if device is AUTO else device)
        try:
            yield
        finally:
            BLOCK_DEVICE.reset(ambient)


class _PicklingPatcher(Patcher):
    def reduce(self, cls: type, reducer: Callable[[Any], Any]) -> None:
        """Inside a block, have every pickler use `reducer` for `cls` and its subclasses."""
        table = copyreg.dispatch_table
        earlier = table.get(cls)

        def reduce(obj: Any) -> Any:
            copying = sys._getframe(1).f_globals.get("__name__") == "copy"  # which keeps devices
            reduced = reducer(obj) if self.is_active() and not copying else None
            if type(reduced) is tuple:
                return reduced
            return earlier(obj) if earlier else obj.__reduce_ex__(2)

        table[cls] = reduce
        self.undo.callback(lambda: table.update({cls: earlier}) if earlier else table.pop(cls, 0))
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            self.reduce(subclass, reducer)

    def wrap_loader(self, owner: Any, name: str) -> None:
        """Make what names a device follow the arrays that a library's own loader gives."""
        self.wrap(owner, name, _load_and_follow)


def _install(patcher: Any) -> None:
    patcher.wrap(pickle, "load", _load)
    patcher.wrap(pickle, "loads", _loads)
    patcher.wrap(pickle, "dump", _dump)
    patcher.wrap(pickle, "dumps", _dumps)
    if is_importable("joblib"):
        patcher.wrap(importlib.import_module("joblib"), "load", _joblib_load)
        patcher.wrap(importlib.import_module("joblib"), "dump", _joblib_dump)
    for library in DEVICE_LIBRARIES:
        if (patch := BACKENDS.named(library).patch) and is_importable(library):
            patch(patcher)
    for cls, rule in user_classes().items():
        patcher.reduce(cls, rule.reduce[0])


_PATCHER = _PicklingPatcher(_install)

# Loading


def _load_and_follow(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if active_session():  # a payload within a load that will see to the whole
        return original(*args, **kwargs)
    with Session() as session:
        loaded = original(*args, **kwargs)
        return (
            follow_devices(loaded, session.placer) if session.placer.placement.has_moved else loaded
        )


def _is_ours(file: Any) -> bool:
    """Whether `dump` wrote a file, as far as can be told without consuming any of it."""
    if not is_path(file) and not getattr(file, "seekable", bool)():
        return begins_ours(getattr(file, "peek", lambda _: b"")(64))
    if is_path(file) and not os.path.isfile(file):  # a FIFO gives its bytes only once
        return False
    start = None if is_path(file) else file.tell()
    try:
        with open_source(file) as source:
            if codec := codec_of(source.head()):
                source = decompressed(codec, source, Limits().decompressed)
            return begins_ours(source.head())
    except Exception:  # the original loader will say what is wrong
        return False
    finally:
        if start is not None:
            file.seek(start)


def _load(original: Callable[..., Any], file: Any, **options: Any) -> Any:
    ours = not is_path(file) and _is_ours(file)
    return load(file) if ours else _load_and_follow(original, file, **options)


def _loads(original: Callable[..., Any], data: Any, /, **options: Any) -> Any:
    if isinstance(data, bytes | bytearray | memoryview) and begins_ours(bytes(data[:64])):
        return load(Source.of(data).file)
    return _load_and_follow(original, data, **options)


def _joblib_load(original: Any, filename: Any, mmap_mode: Any = None, **options: Any) -> Any:
    if _is_ours(filename):
        return load(filename, mmap=bool(mmap_mode))
    return _load_and_follow(original, filename, mmap_mode, **options)


# Saving


def _graph_if_bound(obj: Any) -> Graph | None:
    """Pickle an object that is bound to a device. Any other is left to the original function."""
    with contextlib.suppress(SaveError):
        preview = preview_graph(obj)
        is_registered = any(rule_for(cls).is_users for cls in preview.classes)
        if is_registered or not all(map(is_host, preview.devices)):
            return pickle_graph(obj, Hooks(by_value=False))
    return None


def _dump(original: Any, obj: Any, file: Any, *args: Any, **options: Any) -> None:
    if graph := _graph_if_bound(obj):
        write_graph(graph, file)
    else:
        original(obj, file, *args, **options)


def _dumps(original: Any, obj: Any, *args: Any, **options: Any) -> Any:
    if not (graph := _graph_if_bound(obj)):
        return original(obj, *args, **options)
    write_graph(graph, buffer := io.BytesIO())
    return buffer.getvalue()


def _joblib_dump(
    original: Any, value: Any, filename: Any, compress: Any = 0, *args: Any, **options: Any
) -> Any:
    if not (graph := _graph_if_bound(value)):
        return original(value, filename, compress, *args, **options)
    codec = compress[0] if isinstance(compress, tuple) else compress
    if codec not in CODECS:
        named = _EXTENSIONS.get(str(filename).rpartition(".")[2]) if is_path(filename) else None
        codec = named or ("zlib" if compress else None)
    write_graph(graph, filename, codec)
    return [str(filename)] if is_path(filename) else None
