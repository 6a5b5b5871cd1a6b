"""Replace a local file all at once, or as nearly so as its mount allows."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpupickle.errors import warn
from gpupickle.files import temporary
from gpupickle.files.disk import UNSUPPORTED, NewFile, drop_from_cache, sync_file, sync_folder
from gpupickle.files.freeing import freed_later, wait_until_freed

Fill = Callable[[Any], object]  # writes the contents to an open binary file

_DESCRIPTOR_FOLDERS = ("/dev/fd", "/proc/self/fd")
_DENIED = {errno.EACCES, errno.EPERM, errno.EROFS}
_CANNOT_RENAME = {errno.EBUSY, errno.EEXIST, errno.EXDEV, *_DENIED, *UNSUPPORTED}
_RETRY_SECONDS = (0.01, 0.05, 0.2)
_NOT_ATOMIC = (
    "the file could not be replaced in one step here, so a finished copy was written over it. "
    "Saves here are not atomic: a reader may find part of a file"
)
_NOT_SYNCED = "this file system cannot sync, so a power cut soon after a save may lose the file"

_warned: set[tuple[str, str]] = set()
_keeping_mounts: set[int] = set()  # on which a file could be neither renamed nor removed


def write_atomically(path: str | os.PathLike[str], fill: Fill, fsync: bool | None) -> None:
    """Have `fill` write a new file, which takes the place of `path` unless `fill` raises.

    `fsync=None` syncs only when a file is replaced, since only then can a power cut lose
    something that existed. Pipes, devices and `/dev/stdout` are written to, not replaced.

    This is no context manager, because Ctrl-C can come just as an `__enter__` ends or an `__exit__`
    begins, and the temporary file would then stay.
    """
    path = os.fsdecode(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if old is not None and (not stat.S_ISREG(old.st_mode) or _names_a_descriptor(path)):
        with open(path, "ab" if stat.S_ISREG(old.st_mode) else "wb") as stream:
            fill(stream)
        return
    if old is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    target = os.path.realpath(path)  # a symlink stays, and what it points at is replaced
    folder = os.path.dirname(target)
    sync = old is not None if fsync is None else fsync
    if old is not None and sync:  # unsynced, the old file might be sent to the disk for nothing
        drop_from_cache(target)
    wait_until_freed()  # this save may need the space of the last one's old file
    unfinished: list[str] = []
    with contextlib.ExitStack() as until_synced:
        try:
            with _create(path, target, old is not None, sync, unfinished) as file:
                if old is not None and os.path.dirname(file.name) == folder:
                    _copy_permissions(old, file.name)
                fill(file)
                is_synced = sync and sync_file(file)
            until_synced.enter_context(freed_later(target))
            refusal = None if file.name == target else _try_rename(file.name, target)
        except BaseException:
            for name in unfinished:
                _remove(name)
            raise
        if refusal:
            _copy_over(file.name, target, sync, refusal)
        if sync:
            sync_folder(folder)
    if refusal:
        _warn_once(folder, _NOT_ATOMIC)
    elif sync and not is_synced:
        _warn_once(folder, _NOT_SYNCED)


def _create(path: str, target: str, exists: bool, sync: bool, unfinished: list[str]) -> NewFile:
    """The file to write: beside the target, unless that folder refuses one or would keep it.

    A temporary file is listed as `unfinished` before it exists, since Ctrl-C may come between.
    """

    def create_in(folder: str, mode: int) -> NewFile:
        temporary.sweep(temporary.Folder.local(folder), target)
        unfinished.append(os.path.join(folder, temporary.name_for(target)))
        return NewFile(unfinished[-1], sync, mode)

    try:
        if os.stat(folder := os.path.dirname(target)).st_dev not in _keeping_mounts:
            try:
                return create_in(folder, 0o666)
            except OSError as error:  # a writable file may be mounted into a read-only folder
                if not exists or error.errno not in _DENIED:
                    raise
        if exists:
            return create_in(tempfile.gettempdir(), 0o600)
        file = NewFile(target, sync)
    except OSError as error:  # name the path that the caller knows
        raise OSError(error.errno, error.strerror, path) from None
    unfinished.append(target)
    return file


def _try_rename(finished: str, target: str) -> OSError | None:
    """Rename a finished file, or return the mount's refusal."""
    try:
        _rename(finished, target)
    except FileNotFoundError:
        raise
    except OSError as error:
        return error
    return None


def _copy_over(finished: str, target: str, sync: bool, refusal: OSError) -> None:
    """Copy a finished file that could not be renamed. If that fails too, it is kept."""
    finished = _set_aside(finished, target)
    try:
        if refusal.errno not in _CANNOT_RENAME or _is_mapped(target):
            raise refusal
        with open(finished, "rb") as source, open(target, "wb") as copy:
            shutil.copyfileobj(source, copy, 2 << 20)
            if sync:
                sync_file(copy)
    except OSError as error:
        message = f"{target} could not be replaced ({error.strerror}). The new file is {finished}"
        if os.name == "nt" or _is_mapped(target):
            message += ". A file may be in use for as long as what was loaded with mmap=True lives"
        raise OSError(error.errno, message) from error
    if _remove(finished):
        _remove(finished + temporary.FINISHED)
    else:
        _keeping_mounts.add(os.stat(finished).st_dev)


def _rename(source: str, target: str) -> None:
    """Rename, with a little patience: on Windows a virus scanner may hold either file open."""
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    os.replace(source, target)


def _set_aside(finished: str, target: str) -> str:
    """Put a finished file where no sweep will take it, in plain sight if possible."""
    name = f"{os.path.basename(target)[:48]}.{os.urandom(4).hex()}{temporary.FINISHED}"
    visible = os.path.join(os.path.dirname(finished), name)
    with contextlib.suppress(OSError):
        os.replace(finished, visible)
        return visible
    with contextlib.suppress(OSError):
        open(finished + temporary.FINISHED, "xb").close()
    return finished


def _is_mapped(path: str) -> bool:
    """Whether this process has mapped a file. Writing over it would change the live arrays."""
    try:
        return b" %s\n" % os.fsencode(path) in Path("/proc/self/maps").read_bytes()
    except OSError:
        return False


def _remove(path: str) -> bool:
    with contextlib.suppress(OSError):
        os.unlink(path)
        return True
    return False


def _warn_once(folder: str, message: str) -> None:
    if (folder, message) not in _warned:
        _warned.add((folder, message))
        warn(message)


def _names_a_descriptor(path: str) -> bool:
    """Whether `path` is an open descriptor, such as a `/dev/stdout` redirected to a file."""
    folders = {os.path.realpath(folder) for folder in _DESCRIPTOR_FOLDERS}
    link = os.path.abspath(path)
    while os.path.realpath(os.path.dirname(link)) not in folders:
        if not os.path.islink(link):
            return False
        link = os.path.join(os.path.dirname(link), os.readlink(link))
    return True


def _copy_permissions(old: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(path, *owner)
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.chmod(path, stat.S_IMODE(old.st_mode))
