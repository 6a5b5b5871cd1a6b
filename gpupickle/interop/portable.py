"""`portable()`: the placement rules, for save and load calls in other people's code.

There are two layers. The functions of pickle, cloudpickle, joblib and torch are wrapped, and do
their work by `load` and `dump`. Beneath them, hooks in torch and CuPy catch the arrays of picklers
that no wrapper can reach, such as a `pickle.dumps` that was imported by name before the scope.
"""

import contextlib
import copyreg
import functools
import importlib
import io
import pickle
from collections.abc import Callable, Container
from typing import Any

import cloudpickle

from gpupickle.arrays.library import is_host
from gpupickle.errors import LoadError, SaveError
from gpupickle.files.codecs import CODECS
from gpupickle.files.open import is_path, open_source
from gpupickle.format.framing import begins_ours
from gpupickle.imports import is_importable
from gpupickle.loading.api import first_bytes, load_and_follow, load_instead
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.loading.detect import is_torch_legacy
from gpupickle.patching import Patcher, Scope, Scoped, caller
from gpupickle.registry import BACKENDS, DEVICE_LIBRARIES, rule_for, user_classes
from gpupickle.saving.builder import Graph, Hooks
from gpupickle.saving.options import SaveOptions
from gpupickle.saving.pickler import pickle_graph, preview_graph
from gpupickle.saving.writing import write_graph
from gpupickle.stored_code.own import sends_to_workers, travels
from gpupickle.unpickling.need import SCOPE_REDIRECT
from gpupickle.unpickling.options import AUTO, LoadOptions
from gpupickle.unpickling.placement import SCOPE_DEVICE, Placement
from gpupickle.unpickling.session import TORCH_LOAD
from gpupickle.unpickling.upgrades import Upgrader

_EXTENSIONS = {"z": "zlib", "gz": "gzip", "bz2": "bz2", "xz": "xz", "lzma": "lzma", "lz4": "lz4"}
# The callers whose results are to keep their devices. `load` opens what ``torch.save`` writes.
_KEEP_DEVICES = ("copy", "multiprocessing.reduction", "torch.serialization")


def portable(device: Any = AUTO, *, redirect: bool | None = None) -> Scoped:
    """Within this scope, and on this thread, plain loads work as `load` does, and saves as `dump`.

    That covers ``pickle``, ``cloudpickle``, ``joblib``, ``torch.load`` and ``torch.jit.load``. The
    file's libraries must be installed, and torch's ``weights_only`` is never relaxed.

    :param device: as for `load`. By default, that of the enclosing scope.
    :param redirect: the same.
    """
    Placement(LoadOptions.of(device=device, redirect=redirect).device)  # to refuse bad ones now
    values: dict[Any, Any] = {} if device is AUTO else {SCOPE_DEVICE: device}
    values |= {} if redirect is None else {SCOPE_REDIRECT: redirect}

    def new_scope() -> Scope:
        libraries = filter(is_importable, _PATCHERS_OF)
        return Scope([_PATCHER, *(p for name in libraries for p in _PATCHERS_OF[name])], values)

    return Scoped(new_scope)


def portable_without_imports() -> Scoped:
    """The same, but for only those libraries that are given to `patch_for_good`, whenever it is."""
    values = {patcher.inside: True for each in _PATCHERS_OF.values() for patcher in each}
    return Scoped(lambda: Scope([_PATCHER], values))


def patch_for_good(package: str) -> None:
    for patcher in _PATCHERS_OF.get(package, ()):
        patcher.hold(patch_for_good)


class _PicklingPatcher(Patcher):
    def reduce(
        self, cls: type, reducer: Callable[[Any], Any], but_for: Container[str] = _KEEP_DEVICES
    ) -> None:
        """Inside a scope, have picklers use `reducer` for `cls` and its subclasses.

        `but_for` names the modules whose picklers are to do as ever.
        """
        table = copyreg.dispatch_table
        earlier = table.get(cls)

        def reduce(obj: Any) -> Any:
            reduced = reducer(obj) if self.inside.get() and caller() not in but_for else None
            if type(reduced) is tuple:
                return reduced
            return earlier(obj) if earlier else obj.__reduce_ex__(2)

        self.undo.append(lambda: table.update({cls: earlier}) if earlier else table.pop(cls, 0))
        table[cls] = reduce
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            self.reduce(subclass, reducer, but_for)


def _install(patcher: _PicklingPatcher) -> None:
    for module in pickle, cloudpickle:
        patcher.wrap(module, "load", _load)
        patcher.wrap(module, "loads", _loads)
        patcher.wrap(module, "dump", functools.partial(_dump, module is cloudpickle))
        patcher.wrap(module, "dumps", functools.partial(_dumps, module is cloudpickle))
    if is_importable("joblib"):
        patcher.wrap(importlib.import_module("joblib"), "load", _joblib_load)
        patcher.wrap(importlib.import_module("joblib"), "dump", _joblib_dump)
    for cls, rule in user_classes().items():
        patcher.reduce(cls, rule.reduce[0], but_for=["copy"])


_PATCHER = _PicklingPatcher(_install)
_PATCHERS_OF: dict[str, list[Patcher]] = {
    name: [_PicklingPatcher(patch)]
    for name in DEVICE_LIBRARIES
    if (patch := BACKENDS.named(name).patch)
}
_PATCHERS_OF["torch"].append(TORCH_LOAD)

# Loading


def _load(original: Callable[..., Any], file: Any, **options: Any) -> Any:
    # Whoever asks pickle for the start of torch's legacy stream is reading the rest by hand.
    if not hasattr(file, "readline") or is_torch_legacy(head := first_bytes(file)):
        return original(file, **options)
    if begins_ours(head):  # to which pickle's options make no difference
        return load_instead(file)
    if options.keys() - {"encoding", "errors", "fix_imports", "buffers"}:
        return original(file, **options)  # which raises
    return load_instead(file, **options)


def _loads(original: Callable[..., Any], data: Any, /, **options: Any) -> Any:
    if not isinstance(data, bytes | bytearray | memoryview):
        return original(data, **options)
    return _load(lambda _, **kept: original(data, **kept), io.BytesIO(data), **options)


def _joblib_load(
    original: Any, filename: Any, mmap_mode: Any = None, *args: Any, **options: Any
) -> Any:
    if not mmap_mode or begins_ours(first_bytes(filename)):
        return load_instead(filename, mmap=bool(mmap_mode))
    if is_path(filename) and _needs_upgrades(filename):
        return load_instead(filename)
    return load_and_follow(lambda _: original(filename, mmap_mode, *args, **options))


def _needs_upgrades(path: Any) -> bool:
    """Whether a file must do without joblib's loader, which alone can map its arrays."""
    with contextlib.suppress(LoadError), open_source(path) as source:
        return Upgrader().is_due(Checkpoint(source).session.findings.versions.writer)
    return False


# Saving


def _graph_if_ours(obj: Any, sender: str, is_cloudpickle: bool = False) -> Graph | None:
    """Pickle an object that is bound to a device or has the user's code, for a calling module.

    Any other is left to the original function, and so is all code that goes to the user's workers.
    """
    by_value = not sends_to_workers(sender)
    with contextlib.suppress(SaveError):
        preview = preview_graph(obj)
        has_code = any(map(travels, (*preview.classes, *preview.named)))
        if is_cloudpickle and has_code and not by_value:
            return None
        is_registered = any(rule_for(cls).is_users for cls in preview.classes)
        if (has_code and by_value) or is_registered or not all(map(is_host, preview.devices)):
            return pickle_graph(obj, Hooks(by_value=by_value, is_lenient=True))
    return None


def _dump(
    is_cloudpickle: bool, original: Any, obj: Any, file: Any, *args: Any, **options: Any
) -> None:
    if graph := _graph_if_ours(obj, caller(), is_cloudpickle):
        write_graph(graph, file)
    else:
        original(obj, file, *args, **options)


def _dumps(is_cloudpickle: bool, original: Any, obj: Any, *args: Any, **options: Any) -> Any:
    if not (graph := _graph_if_ours(obj, caller(), is_cloudpickle)):
        return original(obj, *args, **options)
    write_graph(graph, buffer := io.BytesIO())
    return buffer.getvalue()


def _joblib_dump(
    original: Any, value: Any, filename: Any, compress: Any = 0, *args: Any, **options: Any
) -> Any:
    if not (graph := _graph_if_ours(value, caller())):
        return original(value, filename, compress, *args, **options)
    codec = compress[0] if isinstance(compress, tuple) else compress
    if codec not in CODECS:
        named = _EXTENSIONS.get(str(filename).rpartition(".")[2]) if is_path(filename) else None
        codec = named or ("zlib" if compress else None)
    write_graph(graph, filename, SaveOptions(compress=codec))
    return [str(filename)] if is_path(filename) else None
