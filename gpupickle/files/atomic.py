"""Replace a file all at once, or as nearly so as its mount or store allows.

The new file is written under a temporary name, and renamed. That name says which process writes
it, so that a later save can sweep up after one that was killed.
"""

import contextlib
import dataclasses
import errno
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from gpupickle.errors import warn
from gpupickle.files.disk import UNSUPPORTED, drop_from_cache, sync, sync_file, sync_folder
from gpupickle.files.location import Fill, Local, Location, Permissions
from gpupickle.files.open import File, StorageOptions, check_open_file, locate
from gpupickle.files.temporary import TEMPORARY, machine_tag, temporary_name

_FINISHED = ".finished"  # a file of this suffix beside a temporary one says that it must be kept
_DAY = 24 * 60 * 60
_MOST_NAMES = 20_000  # a longer listing would hold up the save
_DENIED = {errno.EACCES, errno.EPERM, errno.EROFS}
_CANNOT_RENAME = {errno.EBUSY, errno.EEXIST, errno.EXDEV, *_DENIED, *UNSUPPORTED}
_NOT_ATOMIC = (
    "the file could not be replaced in one step here, so a finished copy was written over it. "
    "Saves here are not atomic: a reader may find part of a file"
)
_NOT_SYNCED = "this file system cannot sync, so a power cut soon after a save may lose the file"

_warned: set[tuple[str, str]] = set()
_keeping_mounts: set[int] = set()  # on which a file could be neither renamed nor removed


def write_file(
    file: File, fill: Fill, fsync: bool | None = None, storage_options: StorageOptions = None
) -> None:
    """Open a file and have `fill` write it. If that fails, what a path named before stays whole."""
    if isinstance(file, str | os.PathLike) and os.path.basename(file) in ("", ".", ".."):
        raise IsADirectoryError(errno.EISDIR, "It names a folder, not a file", os.fspath(file))
    if isinstance(file, str | os.PathLike):
        write_atomically(locate(file, storage_options).uncached(), fill, fsync)
    else:
        check_open_file(file, "write", "dumps")
        fill(file)
        if fsync:
            file.flush()
            sync(file.fileno())


def write_atomically(
    target: Location, fill: Fill, fsync: bool | None, permissions: Permissions | None = None
) -> None:
    """Have `fill` write a new file, which takes the place of `target` unless `fill` raises.

    `fsync=None` syncs only when a file is replaced, since only then can a power cut lose
    something that existed. Pipes, devices and `/dev/stdout` are written to, not replaced.
    """
    real = target
    if isinstance(target, Local):
        if target.is_stream():
            with open(target.path, "ab" if target.kind() == "file" else "wb") as stream:
                fill(stream)
            return
        check_writable(target)
        if target.makes_folder:
            target.parent().make_folder()
        # A symlink stays, and what it points at is replaced.
        real = dataclasses.replace(target, path=os.path.realpath(target.path))
    old = real.permissions()
    replace(real, fill, old is not None if fsync is None else fsync, permissions or old)
    target.evict()


def check_writable(file: Location) -> None:
    """Refuse to replace a read-only file, although its folder would allow that."""
    if not isinstance(file, Local) or os.access(file.path, os.W_OK):
        return
    # It is asked again, since another writer may have removed the file or made it meanwhile.
    if file.exists() and not os.access(file.path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), file.shown)


def replace(
    target: Location, fill: Fill, sync: bool, permissions: Permissions | None, sweeps: bool = True
) -> None:
    """Put a new file under exactly this name. Only a local one has syncs and permissions.

    This is no context manager, because Ctrl-C can come just as an `__enter__` ends or an `__exit__`
    begins, and the temporary file would then stay.
    """
    if target.upload(fill):
        return
    if target.kind() == "directory":  # fsspec would move the file into it
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), target.shown)
    if sweeps:
        sweep(target.parent())
    if sync := sync and isinstance(target, Local):
        drop_from_cache(target.path)  # unsynced, the old file might be sent to the disk for nothing
    written: list[Location] = []
    is_finished = False
    try:
        with _create(target, sync, permissions, written) as file:
            fill(file)
            is_synced = sync and sync_file(file)
        is_finished = True
        is_atomic = _put_in_place(written[-1], target, sync, permissions)
    except BaseException as error:
        if not is_finished:
            for each in written:
                each.discard()
        elif not isinstance(error, Exception) and written[-1].exists():
            # Ctrl-C. Where a move is a copy, the old file may be half gone, so go through with it.
            _put_in_place(written[-1], target, sync, permissions)
        raise
    if sync:
        sync_folder(target.parent().path)
    if not is_atomic:
        _warn_once(target.parent().path, _NOT_ATOMIC)
    elif sync and not is_synced:
        _warn_once(target.parent().path, _NOT_SYNCED)


def _create(
    target: Location, sync: bool, permissions: Permissions | None, written: list[Location]
) -> Any:
    """The file to write: beside the target, unless that folder refuses one or would keep it.

    It is listed as `written` before it exists, since Ctrl-C may come between.
    """

    def create_in(folder: Location, permissions: Permissions | None) -> Any:
        written.append(folder.child(temporary_name(target.name)))
        return written[-1].create(sync, permissions)

    folder = target.parent()
    if not isinstance(target, Local):
        return create_in(folder, permissions)
    try:
        if os.stat(folder.path).st_dev not in _keeping_mounts:
            try:
                return create_in(folder, permissions)
            except OSError as error:  # a writable file may be mounted into a read-only folder
                if not target.exists() or error.errno not in _DENIED:
                    raise
        if target.exists():
            sweep(elsewhere := Local(tempfile.gettempdir(), tempfile.gettempdir()))
            return create_in(elsewhere, Permissions(0o600))
        file = target.create(sync, permissions)
    except OSError as error:  # name the path that the caller knows
        raise OSError(error.errno, error.strerror, target.shown) from None
    written.append(target)
    return file


def _put_in_place(
    finished: Location, target: Location, sync: bool, permissions: Permissions | None
) -> bool:
    """Rename a finished file, or else copy it and return False. If both fail, it is kept."""
    if finished is target:
        return True
    try:
        finished.rename(target)
        return True
    except FileNotFoundError:
        raise
    except Exception as error:
        refusal = error
    mark = finished.beside(finished.name + _FINISHED)
    with contextlib.suppress(Exception):
        mark.create().close()
    is_local = isinstance(target, Local)
    is_mapped = is_local and _is_mapped(target.path)
    try:
        if not is_local or is_mapped or getattr(refusal, "errno", None) not in _CANNOT_RENAME:
            raise refusal
        _copy_over(finished, target, sync, permissions)
    except Exception as error:
        kept = _in_plain_sight(finished, mark, target)
        message = f"{target.shown} could not be replaced ({error}). The new file is {kept.path}"
        if is_mapped or (is_local and os.name == "nt"):
            message += ". A file may be in use for as long as what was loaded with mmap=True lives"
        raise OSError(getattr(error, "errno", None) or errno.EIO, message) from error
    if finished.discard():
        mark.discard()
    else:
        _keeping_mounts.add(os.stat(finished.path).st_dev)
    return False


def _copy_over(
    finished: Location, target: Location, sync: bool, permissions: Permissions | None
) -> None:
    with (
        finished.open() as source,
        open(target.path, "wb") if target.exists() else target.create(sync, permissions) as copy,
    ):
        shutil.copyfileobj(source, copy, 2 << 20)
        if sync:
            sync_file(copy)


def _in_plain_sight(finished: Location, mark: Location, target: Location) -> Location:
    """Give a file that is kept a name that is not hidden, if that can be done."""
    visible = finished.beside(f"{target.name[:48]}.{os.urandom(4).hex()}{_FINISHED}")
    with contextlib.suppress(Exception):
        finished.rename(visible)
        mark.discard()
        return visible
    return finished


def _is_mapped(path: str) -> bool:
    """Whether this process has mapped a file. Writing over it would change the live arrays."""
    try:
        return b" %s\n" % os.fsencode(path) in Path("/proc/self/maps").read_bytes()
    except OSError:
        return False


def _warn_once(folder: str, message: str) -> None:
    if (folder, message) not in _warned:
        _warned.add((folder, message))
        warn(message)


def sweep(folder: Location) -> None:
    """Remove the temporary files that have been abandoned. Nothing here fails a save."""
    with contextlib.suppress(Exception):  # each file system has errors of its own
        for name in folder.names(_MOST_NAMES):
            if name.endswith(".tmp") and is_abandoned(file := folder.child(name)):
                file.discard()


def is_abandoned(file: Location) -> bool:
    """Whether a file is an unfinished one of ours whose process has died, or that is a day old.

    Only a process of this machine can be seen to have died.
    """
    if ours := TEMPORARY.fullmatch(file.name):
        with contextlib.suppress(Exception):
            has_died = ours["machine"] == machine_tag() and _has_died(int(ours["process"]))
            if has_died or time.time() - file.modified() > _DAY:
                return not file.beside(file.name + _FINISHED).exists()
    return False


def _has_died(process: int) -> bool:
    if os.name == "posix":  # on Windows, signal 0 is Ctrl-C
        try:
            os.kill(process, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
