"""Tell what a file is by its content, and read one object from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpupickle.errors import DamagedFileError, EmptyFileError, LoadError, TruncatedError, warn
from gpupickle.files import compression
from gpupickle.files.signatures import HDF5_MAGIC
from gpupickle.files.source import Source
from gpupickle.format.reader import is_ours
from gpupickle.format.strides import Array
from gpupickle.loading import archives, array_files, hdf5, pickles, torch_files, zfile
from gpupickle.loading.hdf5 import Named
from gpupickle.loading.native import load_native
from gpupickle.objects.find_arrays import named_arrays
from gpupickle.unpickling.session import Session

__all__ = ["Named", "arrays_in", "has_more", "is_known", "plain_arrays", "read", "read_all"]


class Container(NamedTuple):
    name: str
    matches: Callable[[bytes], bool]  # by the first bytes
    read: Callable[[Source, Session], Any]


def _begins(*magics: bytes) -> Callable[[bytes], bool]:
    return lambda head: head.startswith(magics)


def _decompress(source: Source, session: Session) -> Source:
    name = compression.codec_of(source.head()) or ""
    if name != "lzma":
        session.found("checksums", name)
    inner = compression.decompressed(name, source, session.policy.limits.decompressed)
    if not inner.head():
        raise TruncatedError(f"it is truncated: nothing comes out of its {name} stream")
    return inner


# A reader that returns a source has only unwrapped another container. The order matters: a tar
# or safetensors file can begin with any bytes.
_CONTAINERS = (
    Container("tar", archives.is_tar, archives.read_tar),
    Container("safetensors", array_files.is_safetensors, array_files.read_safetensors),
    *(Container(name, _begins(*c.magics), _decompress) for name, c in compression.CODECS.items()),
    Container("joblib 0.9", _begins(b"ZF0x"), zfile.open_zfile),
    Container("zip", _begins(b"PK\x03\x04", b"PK\x05\x06"), archives.read_zip),
    Container("npy", _begins(b"\x93NUMPY"), array_files.read_npy),
    Container("HDF5", _begins(HDF5_MAGIC), hdf5.read_hdf5),
    Container("Keras pickle", hdf5.is_keras_pickle, hdf5.read_keras),
    Container(
        "torch legacy",
        torch_files.is_legacy,
        lambda *args: torch_files.reader("read_legacy")(*args),
    ),
    Container("pickle", pickles.is_pickle, pickles.read_pickle),
)
_OURS = Container("gpupickle", _begins(), load_native)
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
    return is_ours(source) or any(container.matches(head) for container in _CONTAINERS)


def read(source: Source, session: Session) -> tuple[Any, Source]:
    """Read the next object. Also returns the source in which any further one would be."""
    head = source.head()
    if not head:
        raise EmptyFileError("it is empty" if not source.position else "it has no more objects")
    container = (
        _OURS if is_ours(source) else next((c for c in _CONTAINERS if c.matches(head)), None)
    )
    if container is None:
        return _read_doubtful(source, session), source
    session.found("containers", container.name)
    with session.nested():
        result = container.read(source, session)
        return read(result, session) if isinstance(result, Source) else (result, source)


def has_more(source: Source) -> bool:
    """Whether anything but padding follows. Looking also tests a stream's closing checksum."""
    return bool(source.head().strip(b"\r\n\0 "))


def read_all(source: Source, session: Session) -> Any:
    """A whole load: of the object in a file, or of a list of them if it has several."""
    objects: list[Any] = []
    session.meter(source)
    with session:
        while not objects or has_more(source):
            if objects and not (is_known(source) or pickles.may_be_pickle(source.head())):
                warn(f"{source.name} ends in bytes of no known format, which were passed over")
                break
            obj, source = read(source, session)
            objects.append(obj)
    session.findings.objects = len(objects)
    return objects if len(objects) > 1 else objects[0]


def arrays_in(contents: Any) -> dict[str, Array]:
    """The arrays in what an inert load gave, by name. Each still knows its library and device."""
    if isinstance(contents, Named):
        return contents.arrays
    try:
        return named_arrays(contents)
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedFileError(
            f"a model in the file is not put together as one is: {error!r}"
        ) from error


def plain_arrays(contents: Any) -> dict[str, Array]:
    arrays = arrays_in(contents)
    return arrays if isinstance(contents, Named) else {k: np.asarray(v) for k, v in arrays.items()}


def _read_doubtful(source: Source, session: Session) -> Any:
    head = source.head()
    for starts, message in _MISTAKES.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(starts):  # type: ignore[arg-type]
            raise LoadError(message)
    if not pickles.may_be_pickle(head):
        raise LoadError(f"it is not a pickle or another known format: it begins with {head[:16]!r}")
    session.found("containers", "pickle")
    return pickles.read_pickle(source, session)
