"""Tell what a file is by its content, and read one object from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpupickle.errors import EmptyFileError, LoadError, TruncatedError
from gpupickle.files import compression
from gpupickle.files.hdf5 import HDF5_MAGIC
from gpupickle.files.source import Source
from gpupickle.format.reader import is_ours
from gpupickle.loading import archives, array_files, hdf5, pickles, zfile
from gpupickle.loading.folder import Folder
from gpupickle.loading.folder_kinds import read_folder
from gpupickle.loading.native import load_native
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import Session


class FileKind(NamedTuple):
    name: str
    matches: Callable[[bytes], bool]  # by the first bytes
    read: Callable[[Source, Session], Any]


class SeenBlobs(dict[bytes, Any]):
    """What the blobs within one object were loaded as. The next object shares none of that."""


def _begins(*magics: bytes) -> Callable[[bytes], bool]:
    return lambda head: head.startswith(magics)


def _decompress(source: Source, session: Session) -> Source:
    name = compression.codec_of(source.head()) or ""
    if name != "lzma":
        session.found("checksums", name)
    inner = compression.Decompressed(name, source, session.budget)
    if not inner.head():
        raise TruncatedError(f"it is truncated: nothing comes out of its {name} stream")
    return inner


def _archive(kind: str) -> Callable[[Source, Session], Any]:
    return lambda source, session: archives.read_archive(kind, source, session, read, is_known)


def is_torch_legacy(head: bytes) -> bool:
    magic = 0x1950A86A20F9469CFC6C
    pickled = b"\x8a\x0a" + magic.to_bytes(10, "little") + b".", b"L%dL\n." % magic
    return any(each in head[:28] for each in pickled)


def _read_torch_legacy(source: Source, session: Session) -> Any:
    return BACKENDS.named("torch").readers["torch legacy"](source, session)


# A reader that returns a source has only unwrapped another container. The order matters: a tar
# or safetensors file can begin with any bytes.
_KINDS = (
    FileKind("tar", archives.is_tar, _archive("tar")),
    FileKind("safetensors", array_files.is_safetensors, array_files.read_safetensors),
    *(FileKind(name, _begins(*c.magics), _decompress) for name, c in compression.CODECS.items()),
    FileKind("joblib 0.9", _begins(b"ZF0x"), zfile.open_zfile),
    FileKind("zip", _begins(b"PK\x03\x04", b"PK\x05\x06"), _archive("zip")),
    FileKind("npy", _begins(array_files.NPY_MAGIC), array_files.read_npy),
    FileKind("HDF5", _begins(HDF5_MAGIC), hdf5.read_hdf5),
    FileKind("Keras pickle", hdf5.is_keras_pickle, hdf5.read_keras),
    FileKind("torch legacy", is_torch_legacy, _read_torch_legacy),
    FileKind("pickle", pickles.is_pickle, pickles.read_pickle),
)
_OURS = FileKind("gpupickle", _begins(), load_native)
_MISTAKES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"/annex/objects/": "it is a git-annex pointer, not the file itself: run `git annex get`",
    (b"<!doctype html", b"<html", b"<head", b"<?xml"): (
        "it is an HTML or XML page, most likely the error or preview page that a download gave: "
        "fetch the raw file again"
    ),
}


def is_known(source: Source) -> bool:
    """Whether a file is surely one that `read` reads."""
    head = source.head()
    return bool(head) and (is_ours(source) or any(each.matches(head) for each in _KINDS))


def read(source: Source, session: Session) -> tuple[Any, Source]:
    """Read the next object. Also returns the source in which any further one would be."""
    if isinstance(source, Folder):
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
        result = container.read(source, session)
        return read(result, session) if isinstance(result, Source) else (result, source)


def has_more(source: Source) -> bool:
    """Whether anything but padding follows. Looking also tests a stream's closing checksum."""
    return bool(source.head().strip(b"\r\n\0 "))


def _read_doubtful(source: Source, session: Session) -> Any:
    head = source.head()
    for starts, message in _MISTAKES.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(starts):  # type: ignore[arg-type]
            raise LoadError(message)
    if not pickles.may_be_pickle(head):
        raise LoadError(f"it is not a pickle or another known format: it begins with {head[:16]!r}")
    session.found("containers", "pickle")
    return pickles.read_pickle(source, session)
