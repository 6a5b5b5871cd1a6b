"""Take from this process the calls that macOS or Windows lacks."""

import mmap
import os

from gpupickle.files import disk

_LINUX_ONLY = "sched_getaffinity posix_fallocate posix_fadvise fdatasync O_DIRECT MADV_HUGEPAGE"
_UNIX_ONLY = "pread preadv pwrite pwritev chown fchown MADV_DONTNEED MAP_PRIVATE MAP_ANONYMOUS"
LACKING = {"macos": _LINUX_ONLY, "windows": f"{_LINUX_ONLY} {_UNIX_ONLY}"}


def imitate(system):
    for module in os, mmap:
        for name in LACKING[system].split():
            vars(module).pop(name, None)
    disk._LIBC = None
