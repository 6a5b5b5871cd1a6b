"""Replace a file all at once or not at all."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

_DESCRIPTOR_FOLDERS = ("/dev/fd", "/proc/self/fd")


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], fsync: bool | None = None) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` if the block ends without an error.

    `fsync=None` syncs only when a file is replaced, since only then can a power cut lose
    something that existed. Pipes, devices and `/dev/stdout` are written to, not replaced.
    """
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if old is not None and (not stat.S_ISREG(old.st_mode) or _names_a_descriptor(path)):
        with open(path, "ab" if stat.S_ISREG(old.st_mode) else "wb") as stream:
            yield stream
        return
    if old is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))

    target = os.path.realpath(path)  # a symlink stays, and what it points at is replaced
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    sync = old is not None if fsync is None else fsync
    try:
        with _create(temporary, path) as file:
            if old is not None:
                _copy_permissions(old, temporary)
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        _sync_folder(folder)


def _names_a_descriptor(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is an open descriptor, such as a `/dev/stdout` redirected to a file."""
    folders = {os.path.realpath(folder) for folder in _DESCRIPTOR_FOLDERS}
    link = os.path.abspath(path)
    while os.path.realpath(os.path.dirname(link)) not in folders:
        if not os.path.islink(link):
            return False
        link = os.path.join(os.path.dirname(link), os.readlink(link))
    return True


def _create(temporary: str, path: str | os.PathLike[str]) -> BinaryIO:
    try:
        return open(temporary, "x+b")
    except OSError as error:  # name the path that the caller knows
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _copy_permissions(old: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(path, *owner)
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.chmod(path, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # Windows and some mounts cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
