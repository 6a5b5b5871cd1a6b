"""Write to files, and ask of the disk what makes that fast and safe."""

import contextlib
import ctypes
import errno
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_BULK = 1 << 20  # for fewer bytes than this, a further system call costs more than it saves
_SYNC_FILE_RANGE_WRITE = 2
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


class NewFile(io.BufferedRandom):
    """A file that was created for this save.

    If it `will_sync`, its bytes start for the disk as they come, which leaves the sync little to
    wait for.
    """

    def __init__(self, path: str, will_sync: bool, mode: int = 0o666) -> None:
        super().__init__(io.FileIO(path, "x+", opener=functools.partial(os.open, mode=mode)))
        self._will_sync = will_sync

    def reserve(self, nbytes: int) -> bool:
        """Claim space for the next `nbytes`, and return whether to write them out of order.

        Writes are then faster, and a full disk is found before the work. The mounts that take only
        sequential writes cannot reserve. `os.posix_fallocate` hides that, by writing every block.
        """
        if nbytes <= _BULK:
            return False
        if _LIBC is None:
            return hasattr(os, "pwrite")
        start, size = ctypes.c_int64(self.tell()), ctypes.c_int64(nbytes)
        failed = _LIBC.fallocate(self.fileno(), 0, start, size)
        if failed and (code := ctypes.get_errno()) in _FULL:
            raise OSError(code, os.strerror(code))
        return not failed

    @contextlib.contextmanager
    def out_of_order(self, nbytes: int) -> Iterator[Callable[[memoryview, int], None]]:
        """Yield a function by which any thread writes data at an offset in the next `nbytes`.

        If the mount refuses such a write, the block ends early and what it wrote is taken back.
        """
        self.flush()
        start = self.tell()
        try:
            yield lambda data, offset: self._write_at(data, start + offset)
        except OSError as error:
            if error.errno not in {errno.ESPIPE, *UNSUPPORTED}:
                raise
            self.truncate(start)
        else:
            self.seek(start + nbytes)

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._send(self.tell() - count, count)
        return count

    def _write_at(self, data: memoryview, position: int) -> None:
        while data:
            count = os.pwrite(self.fileno(), data, position)
            self._send(position, count)
            data, position = data[count:], position + count

    def _send(self, start: int, nbytes: int) -> None:
        """Have the kernel start to write some bytes to the disk, and do not wait."""
        if _LIBC and self._will_sync and nbytes >= _BULK:
            span = ctypes.c_int64(start), ctypes.c_int64(nbytes)
            _LIBC.sync_file_range(self.fileno(), *span, _SYNC_FILE_RANGE_WRITE)


def drop_from_cache(path: str) -> None:
    """Free the memory that caches a file which is to be replaced, for its successor to use.

    A virtual machine may have handed all its other free memory back to the host, and pays several
    times the cost of a write to get it again.
    """
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync(descriptor: int) -> None:
    """Wait until a file is on the disk. On macOS `os.fsync` leaves it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # network mounts do not have it
            if error.errno not in {errno.ENOTTY, *UNSUPPORTED}:
                raise
    os.fsync(descriptor)


def sync_file(file: Any) -> bool:
    """Wait until an open file is on the disk. Returns False if its mount cannot do that."""
    file.flush()
    try:
        sync(file.fileno())
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def sync_folder(folder: str) -> None:
    """Wait until a folder's list of names is on the disk."""
    with contextlib.suppress(OSError):  # Windows and some mounts cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


_COPYING_FILES = (NewFile, io.BufferedWriter, io.BufferedRandom, io.BytesIO, io.FileIO)


def write_all(file: Any, data: memoryview) -> None:
    """Write all of `data`, even to a raw file that takes a part at a time."""
    while data:
        # A file of unknown kind may keep what it is given, and the stage will be overwritten.
        count = file.write(data if type(file) in _COPYING_FILES else bytes(data))
        if not isinstance(file, io.RawIOBase):
            return
        if count is None:
            raise BlockingIOError(errno.EAGAIN, "the file is non-blocking, and is not ready")
        data = data[count:]
