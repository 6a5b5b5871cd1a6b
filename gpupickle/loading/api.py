"""`load`, `loads` and `Unpickler`, and the same in the place of another library's loader."""

import contextlib
import gc
import io
import os
import pickle
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import IO, Any

from gpupickle.arrays.library import OutOfMemoryError
from gpupickle.errors import LoadError, MissingCodeError, OptionError, warn
from gpupickle.files.open import File, StorageOptions, is_path, open_source, resume, suspend
from gpupickle.files.source import HEAD, Source
from gpupickle.imports import ours, package_of
from gpupickle.loading import detect
from gpupickle.loading.detect import open_checkpoint
from gpupickle.patching import caller
from gpupickle.unpickling.adapt import adapt
from gpupickle.unpickling.options import AUTO, LoadOptions, refuse_unknown
from gpupickle.unpickling.other_versions import doubts_of
from gpupickle.unpickling.session import Session, active_session


def load(
    file: File,
    *,
    device: Any = AUTO,
    mmap: bool = False,
    unwrap: bool = False,
    missing: str = "error",
    code: str = "auto",
    rename: Mapping[str, Any] | None = None,
    safe: bool = False,
    trusted: Collection[Any] = (),
    encoding: str | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
    redirect: bool | None = None,
    dtype: Any = None,
    errors: str = "strict",
    fix_imports: bool = True,
    buffers: Iterable[Any] | None = None,
    **unknown: Any,
) -> Any:
    """Load a file that `dump`, pickle, joblib, ``torch.save`` or another tool wrote.

    Like ``pickle.load``, this runs whatever code the file names, unless `safe` is set.

    :param file: a path, an fsspec URL or a binary file. A file object yields one object a call.
        A path or URL may also name a :ref:`checkpoint's folder <folders>`.
    :param device: where arrays that were on an accelerator go: "auto", "same", a device, or a
        mapping such as ``{"cuda:2": "cuda:0"}``. ``GPUPICKLE_DEVICE`` replaces the default.
    :param mmap: map the file copy-on-write in place of reading it. Its arrays go unchecked.
    :param unwrap: return ``unwrap(obj)``.
    :param missing: "error", or "stub" for a `Missing` wherever a class is absent.
    :param code: :ref:`whose code runs <which-code>`: "auto", the file's ("saved"), or the
        program's wherever it has the name ("live").
    :param rename: maps dotted names and module prefixes to other names, or to objects.
    :param safe: run nothing outside an allow-list.
    :param trusted: names, classes, functions and presets to add to that list.
    :param encoding: of Python 2 strings. By default text is told from binary data.
    :param progress: show a progress bar.
    :param storage_options: for fsspec, when `file` is a URL.
    :param limits: other values for "nesting", "decompressed_bytes" and "opcodes".
    :param redirect: whether the model enters a `redirect` for each call. By default it does if
        it came from a GPU that is not here, or its settings or its code ask for one.
    :param dtype: what to cast floating-point arrays to as they are read, such as "float32". A
        value that is too large for it is an error.
    :param errors: as for ``pickle.load``, and so are `fix_imports` and `buffers`.
    """
    arguments = locals()
    refuse_unknown(unknown)
    if caller() == "torch.serialization":
        # As its `pickle_module`, we are asked for the small pickles of a legacy file one by one.
        return pickle.load(file, encoding=encoding or "utf-8")  # type: ignore[arg-type]
    options = LoadOptions.of(**{name: arguments[name] for name in _OPTIONS})
    return _load(open_checkpoint(file, storage_options), options, whole=is_path(file))


_OPTIONS = [*(load.__kwdefaults__ or ())]


def loads(data: bytes | bytearray | memoryview, /, **options: Any) -> Any:
    """Load from bytes. The options are those of `load`."""
    try:
        file = io.BytesIO(data if type(data) is bytes else memoryview(data))
    except TypeError:
        kind = type(data).__name__
        raise OptionError(f"loads takes bytes, not {kind}; for a file there is load") from None
    return load(file, **options)


class Unpickler(pickle.Unpickler):
    """`load` as a class, used and subclassed like `pickle.Unpickler`.

    The options are those of `load`. A subclass's ``find_class`` sees every name, those in nested
    pickles too.
    """

    def __init__(self, file: IO[bytes], **options: Any) -> None:
        refuse_unknown(name for name in options if name not in _OPTIONS)
        super().__init__(file)
        self._file = file
        self._options = LoadOptions.of(**options)
        self._memo = ours("loading.pickles.SharedMemo")(is_expected=True)

    def find_class(self, module: str, name: str) -> Any:
        """What a pickled name stands for: renamed, replaced, imported, or else a stub."""
        running = active_session()
        with contextlib.nullcontext(running) if running else Session(self._options) as session:
            return session.names.find(module, name)

    def load(self) -> Any:
        """Read the next object from the file."""
        options = self._options._replace(
            find_class=self.find_class, persistent_load=self._placing_persistent_load()
        )
        return _load(open_source(self._file), options, memo=self._memo)

    def _placing_persistent_load(self) -> Callable[[Any], Any] | None:
        """The `persistent_load`. In a subclass of torch's own, it is told the device."""
        fetch = getattr(self, "persistent_load", None)
        if not fetch or package_of(type(self)) != "torch":
            return fetch
        place = ours("backends.torch.tensors.place_storage")
        return lambda pid: fetch(place(pid))


def _load(file: contextlib.AbstractContextManager[Source], options: LoadOptions, **how: Any) -> Any:
    """Open a file and load its next object."""
    with file as source:
        return load_source(source, options, **how)


def load_source(
    source: Source, options: LoadOptions, *, whole: bool = False, memo: Any = None
) -> Any:
    """Load the next object. Every load comes through here.

    With `whole`, the caller cannot come back for what follows. One that does may keep a `memo`.
    """
    outer = active_session()
    session = Session(outer.options.for_nested_load(options) if outer else options)
    session.memo = memo
    try:
        with session.findings.versions.explaining_errors(), session:
            source, rest = resume(source)
            session.limit_by(source)
            obj, rest = detect.read(rest, session)
            if not whole:
                suspend(source, rest)
            elif detect.has_more(rest):
                warn(
                    f"{source.name} holds more after its first object; to get each in turn, "
                    "open it and call load on the file object until EOFError"
                )
            example = session.findings.example_of(obj)
            obj = adapt(obj, session, outer)
            session.findings.doubts += doubts_of(session.findings.versions, example is not None)
            if session.findings.doubts and not session.names.will_fail:
                ours("loading.replaying.settle_doubts")(obj, example, session, outer)
            return obj
    except OutOfMemoryError as error:
        cause: BaseException | None = error
        while cause is not None:  # the frames that were building the object still hold it
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        gc.collect()
        session.placer.release()
        raise
    finally:
        session.close()  # Ctrl-C may have come just as its block began or ended


def load_instead(file: Any, **options: Any) -> Any:
    """Do another library's load call. `options` are the fields of `LoadOptions`.

    Where the file's own code or an import failed, this raises that very error, since the caller
    was written for a plain loader and may handle it.
    """
    try:
        with open_source(file) as source:
            return load_source(source, LoadOptions.of(keeps_shards=True, **options))
    except LoadError as error:
        is_passed_on = type(error) in (LoadError, MissingCodeError)
        if not (is_passed_on and error.__cause__):
            raise
        cause = error.__cause__
    raise cause


def load_and_follow(load: Callable[[Session], Any], **options: Any) -> Any:
    """Let a loader that cannot be replaced do its work, and then point the device fields."""
    outer, own = active_session(), LoadOptions.of(**options)
    with Session(outer.options.for_nested_load(own) if outer else own) as session:
        loaded = load(session)
        if session.placer.placement.has_moved:
            loaded = ours("unpickling.follow.follow_devices")(loaded, session.placer)
        return adapt(loaded, session, outer)


def first_bytes(file: Any) -> bytes:
    """The start of what a path or an open file holds, as far as it shows without being consumed."""
    if is_path(file):
        if not os.path.isfile(file):  # a FIFO gives its bytes only once
            return b""
        with open(file, "rb") as opened:
            return opened.read(HEAD)
    if hasattr(file, "peek"):
        return bytes(file.peek(HEAD))
    if not getattr(file, "seekable", bool)():
        return b""
    start, head = file.tell(), file.read(HEAD)
    file.seek(start)
    return head if type(head) is bytes else b""
