"""Tell what a file is by its content, and read one object from it.

The readers are given by name, so that a load imports only those that its file needs.
"""

import contextlib
import os
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpupickle.errors import EmptyFileError, LoadError, TruncatedError
from gpupickle.files.codecs import CODECS, codec_of
from gpupickle.files.open import (
    File,
    StorageOptions,
    locate,
    naming_errors,
    open_source,
    wait_for_saves,
)
from gpupickle.files.source import Source
from gpupickle.format.reader import is_ours
from gpupickle.imports import imported, ours
from gpupickle.unpickling.session import Session

NPY_MAGIC = b"\x93NUMPY"

_FOLDER = "loading.folder.Folder"
_INDEX_NAME = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)
_LONGEST_SAFETENSORS_HEADER = 100_000_000  # the safetensors library's own limit
_ZFILE_HEADER = 21  # some versions pad it with one more space


class FileKind(NamedTuple):
    name: str
    matches: Callable[[bytes], bool]  # by the first bytes
    reader: str  # of a function of ours: (source, session) -> the object


class SeenBlobs(dict[bytes, Any]):
    """What the blobs within one object were loaded as. The next object shares none of that."""


def _begins(*magics: bytes) -> Callable[[bytes], bool]:
    return lambda head: head.startswith(magics)


def _asks(name: str) -> Callable[[bytes], bool]:
    return lambda head: ours(name)(head)


def _is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and not head.startswith(pickle.PROTO)


def _is_safetensors(head: bytes) -> bool:
    sized = 2 <= int.from_bytes(head[:8], "little") <= _LONGEST_SAFETENSORS_HEADER
    return sized and head[8:10] in (b'{"', b"{}", b"{ ", b"{\n")


def _decompressed(codec: str, source: Source, session: Session) -> Source:
    inner: Source = ours("files.compression.Decompressed")(codec, source, session.budget)
    return inner


def decompress(source: Source, session: Session) -> Source:
    name = codec_of(source.head()) or ""
    if name != "lzma":
        session.found("checksums", name)
    inner = _decompressed(name, source, session)
    if not inner.head():
        raise TruncatedError(f"it is truncated: nothing comes out of its {name} stream")
    return inner


def open_zfile(source: Source, session: Session) -> Source:
    """Open a compressed file of joblib 0.9 or older: "ZF", a length in hexadecimal, and zlib."""
    source.read(_ZFILE_HEADER + source.head()[_ZFILE_HEADER:].startswith(b" "))
    session.found("checksums", "zlib")
    return _decompressed("zlib", source, session)


def is_torch_legacy(head: bytes) -> bool:
    magic = 0x1950A86A20F9469CFC6C
    pickled = b"\x8a\x0a" + magic.to_bytes(10, "little") + b".", b"L%dL\n." % magic
    return any(each in head[:28] for each in pickled)


# A reader that returns a source has only unwrapped another container. The order matters: a tar
# or safetensors file can begin with any bytes.
_KINDS = (
    FileKind("tar", _is_tar, "loading.archives.read_tar"),
    FileKind("safetensors", _is_safetensors, "loading.array_files.read_safetensors"),
    *(FileKind(n, _begins(*c.magics), "loading.detect.decompress") for n, c in CODECS.items()),
    FileKind("joblib 0.9", _begins(b"ZF0x"), "loading.detect.open_zfile"),
    FileKind("zip", _begins(b"PK\x03\x04", b"PK\x05\x06"), "loading.archives.read_zip"),
    FileKind("npy", _begins(NPY_MAGIC), "loading.array_files.read_npy"),
    FileKind("HDF5", _asks("files.hdf5.is_hdf5"), "loading.array_files.read_hdf5"),
    FileKind("Keras pickle", _asks("files.hdf5.is_keras_pickle"), "loading.array_files.read_keras"),
    FileKind("torch legacy", is_torch_legacy, "backends.torch.files.read_legacy"),
    FileKind("pickle", _asks("loading.pickles.is_pickle"), "loading.pickles.read_pickle"),
)
_OURS = FileKind("gpupickle", _begins(), "loading.native.load_native")
_MISTAKES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"/annex/objects/": "it is a git-annex pointer, not the file itself: run `git annex get`",
    (b"<!doctype html", b"<html", b"<head", b"<?xml"): (
        "it is an HTML or XML page, most likely the error or preview page that a download gave: "
        "fetch the raw file again"
    ),
}


@contextlib.contextmanager
def open_checkpoint(file: File, storage_options: StorageOptions = None) -> Iterator[Source]:
    """Open a file to read. A folder, or the index of its shards, is opened as a `Folder`."""
    place = locate(file, storage_options) if isinstance(file, str | os.PathLike) else None
    wait_for_saves(place or file)
    if place and _INDEX_NAME.search(place.name):
        wait_for_saves(place.parent())
        folder = ours(_FOLDER)(place.parent(), place.name)
    elif place and (place.shown.endswith("/") or place.kind() == "directory"):
        folder = ours(_FOLDER)(place)
    else:
        with open_source(place or file) as source:
            try:
                yield source
            except LoadError as error:
                if place and isinstance(error, ours("loading.folder.OneRankError")):
                    error.name_others(place.name, ours(_FOLDER)(place.parent()).names())
                raise
        return
    folder.name = place.shown
    with contextlib.closing(folder), naming_errors(place.shown):
        yield folder
        folder.release()


def is_known(source: Source) -> bool:
    """Whether a file is surely one that `read` reads."""
    head = source.head()
    return bool(head) and (is_ours(source) or any(each.matches(head) for each in _KINDS))


def read(source: Source, session: Session) -> tuple[Any, Source]:
    """Read the next object. Also returns the source in which any further one would be."""
    if isinstance(source, imported("gpupickle.loading.folder", "Folder") or ()):
        read_folder = ours("loading.folder_kinds.read_folder")
        return read_folder(source, session, lambda file: read(file, session)[0]), source
    if not session.is_nested:
        session.local(SeenBlobs).clear()
    head = source.head()
    if not head:
        raise EmptyFileError("it is empty" if not source.position else "it has no more objects")
    container = _OURS if is_ours(source) else next((c for c in _KINDS if c.matches(head)), None)
    if container is None:
        return _read_doubtful(source, session), source
    session.found("containers", container.name)
    with session.nested():
        result = ours(container.reader)(source, session)
        return read(result, session) if isinstance(result, Source) else (result, source)


def has_more(source: Source) -> bool:
    """Whether anything but padding follows. Looking also tests a stream's closing checksum."""
    return bool(source.head().strip(b"\r\n\0 "))


def _read_doubtful(source: Source, session: Session) -> Any:
    head = source.head()
    for starts, message in _MISTAKES.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(starts):  # type: ignore[arg-type]
            raise LoadError(message)
    if not ours("loading.pickles.may_be_pickle")(head):
        raise LoadError(f"it is not a pickle or another known format: it begins with {head[:16]!r}")
    session.found("containers", "pickle")
    return ours("loading.pickles.read_pickle")(source, session)
