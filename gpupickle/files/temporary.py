"""Name the temporary files of saves, and remove those that killed saves have left."""

import contextlib
import functools
import itertools
import os
import platform
import re
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

FINISHED = ".finished"  # a file of this suffix beside a temporary one says that it must be kept

_NAME = re.compile(r"\..*\.gpupickle-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{12}\.tmp", re.DOTALL)
_DAY = 24 * 60 * 60
_MOST_NAMES = 20_000  # a longer listing would hold up the save
_REST = 100  # times as long as a sweep took, before the same folder has another
_next_sweeps: dict[str, float] = {}


class Folder(NamedTuple):
    """A local or remote folder, and its file system's functions, each of which takes a path."""

    path: str
    list: Callable[[str], Iterable[str]]
    modified: Callable[[str], float]
    remove: Callable[[str], object]

    @classmethod
    def local(cls, path: str) -> "Folder":
        return cls(path, _paths_in, os.path.getmtime, os.unlink)


def name_for(target: str) -> str:
    """A new hidden name that says which file it is to become, and which process writes it."""
    owner = f"{_machine()}-{os.getpid()}"
    return f"{_prefix(target)}gpupickle-{owner}-{os.urandom(6).hex()}.tmp"


def sweep(folder: Folder, target: str) -> None:
    """Remove the unfinished files of processes that have died, or that are a day old.

    Only a process of this machine can be seen to have died. Nothing here fails a save.
    """
    start = time.monotonic()
    if start < _next_sweeps.get(folder.path, 0):
        return
    with contextlib.suppress(Exception):  # each remote file system has errors of its own
        paths = set(itertools.islice(folder.list(folder.path), _MOST_NAMES))
        for path in paths:
            if path.endswith(".tmp") and path + FINISHED not in paths:
                with contextlib.suppress(Exception):
                    if _is_abandoned(folder, path, target):
                        folder.remove(path)
    if len(_next_sweeps) > _MOST_NAMES:
        _next_sweeps.clear()
    _next_sweeps[folder.path] = start + _REST * (time.monotonic() - start)


def _is_abandoned(folder: Folder, path: str, target: str) -> bool:
    name = os.path.basename(path)
    if ours := _NAME.fullmatch(name):
        if ours[1] == _machine() and _has_died(int(ours[2])):
            return True
    elif not re.fullmatch(re.escape(_prefix(target)) + r"[0-9a-f]{12}\.tmp", name):  # as in 0.1.0
        return False
    return time.time() - folder.modified(path) > _DAY


def _prefix(target: str) -> str:
    return f".{os.path.basename(target)[:48]}."


def _paths_in(folder: str) -> Iterable[str]:
    with os.scandir(folder) as entries:
        yield from (entry.path for entry in entries)


@functools.cache
def _machine() -> str:
    """A tag that two processes share only if a process id means the same to both."""
    parts = [platform.node()]
    with contextlib.suppress(OSError):  # machines and containers may share a name
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return f"{zlib.crc32(repr(parts).encode()):08x}"


def _has_died(process: int) -> bool:
    if os.name == "posix":  # on Windows, signal 0 is Ctrl-C
        try:
            os.kill(process, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
