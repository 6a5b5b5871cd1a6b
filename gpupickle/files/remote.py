"""Files behind fsspec URLs."""

import contextlib
import errno
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from gpupickle.errors import require
from gpupickle.files import temporary
from gpupickle.files.atomic import Fill, write_atomically
from gpupickle.files.source import RandomAccess

_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]+"
_URL = re.compile(f"({_SCHEME}::)*{_SCHEME}://|({'|'.join(_CACHES)})::")
_GLOB = re.compile(r"[*?[]")
_FIRST_READ = 64 << 10
_LARGEST_READ = 32 << 20
_UPLOADS_ARE_ATOMIC = {"s3", "s3a", "gs", "gcs"}  # nothing is replaced until one is committed


def is_url(file: object) -> bool:
    return isinstance(file, str) and bool(_URL.match(file))


def locate(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system of a URL, and the path within it."""
    found: tuple[Any, str] = require("fsspec.core", "a URL").url_to_fs(
        url, **(storage_options or {})
    )
    return found


class _Ranges(RandomAccess):
    """A remote file, fetched in ranges that double for as long as reading goes straight on.

    Each of fsspec's caches has one size of block, which is too large for a look at a file's ends
    or too small for the rest.
    """

    def __init__(self, system: Any, path: str, size: int) -> None:
        super().__init__(size)
        self._system, self._path = system, path
        self._start, self._block = 0, b""

    def readinto(self, buffer: Any) -> int:
        view, at = memoryview(buffer).cast("B"), self._position - self._start
        if self._position >= self._nbytes:
            return 0
        if not 0 <= at < len(self._block):
            goes_on = 0 <= at - len(self._block) < _FIRST_READ  # a zip's reader skips a few bytes
            ahead = 2 * len(self._block) if goes_on else 0
            nbytes = min(max(ahead, len(view), _FIRST_READ), _LARGEST_READ)
            end = min(self._position + nbytes, self._nbytes)
            self._block = b""
            self._block = self._system.cat_file(self._path, start=self._position, end=end)
            # A server that knows nothing of ranges sends the whole file.
            self._start = 0 if len(self._block) == self._nbytes else self._position
            at = self._position - self._start
        count = min(len(view), len(self._block) - at)
        view[:count] = memoryview(self._block)[at : at + count]
        self._position += count
        return count


def open_to_read(url: str, storage_options: Mapping[str, Any] | None) -> Any:
    system, path = locate(url, storage_options)
    if "file" in _protocols(system):
        return open(path, "rb")
    system.invalidate_cache(path)  # another process may have replaced it
    size = system.size(path)
    return (
        system.open(path, "rb") if size is None else io.BufferedReader(_Ranges(system, path, size))
    )


def write_url(
    url: str, fill: Fill, fsync: bool | None, storage_options: Mapping[str, Any] | None
) -> None:
    """Open a URL and have `fill` write it. If that fails, what it named before stays whole."""
    system, path = locate(url, storage_options)
    with contextlib.ExitStack() as stack:
        while not _protocols(system).isdisjoint(_CACHES):
            stack.callback(_evict, system, path)
            system = system.fs
        if "file" in _protocols(system):
            if system.auto_mkdir:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, fill, fsync)
        elif _protocols(system) & _UPLOADS_ARE_ATOMIC:
            _upload(system, path, fill)
        else:
            _write_and_move(system, path, fill)


def _protocols(system: Any) -> set[str]:
    protocol = type(system).protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)


def _evict(cache: Any, path: str) -> None:
    """Drop a cache's copy of a file, or the next load would give the old model."""
    with contextlib.suppress(FileNotFoundError):
        if "simplecache" in _protocols(cache):  # it keeps no list from which to pop
            os.unlink(os.path.join(cache.storage[-1], cache.hash_name(path)))
        else:
            cache.pop_from_cache(path)


def _upload(system: Any, path: str, fill: Fill) -> None:
    upload = system.open(path, "wb", autocommit=False, block_size=_LARGEST_READ)
    try:
        fill(upload)
        upload.close()
        upload.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            upload.discard()
        upload.closed = True  # or it would be flushed when it is collected
        raise


def _write_and_move(system: Any, path: str, fill: Fill) -> None:
    if system.isdir(path):  # `mv` would move the file into it
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    parent = path[: path.rfind("/") + 1]
    folder = temporary.Folder(
        parent,
        lambda folder: system.ls(folder, detail=False),
        lambda file: system.modified(file).timestamp(),
        system.rm_file,
    )
    temporary.sweep(folder, path)
    written = parent + temporary.name_for(path)
    try:
        with system.open(written, "wb") as file:
            fill(file)
    except BaseException:
        with contextlib.suppress(Exception):
            system.rm_file(written)
        raise
    try:
        _move(system, written, path)
    except Exception as error:
        with contextlib.suppress(Exception):
            system.touch(written + temporary.FINISHED)
        message = f"{path} could not be replaced ({error!r}). The new file is {written}"
        raise OSError(message) from error


def _move(system: Any, source: str, target: str) -> None:
    """Move one file. fsspec's own `mv` would take `run[1]` for a pattern."""
    if _GLOB.search(target):
        with contextlib.suppress(NotImplementedError):  # then it has a real rename, as SFTP does
            system.cp_file(source, target)
            system.rm_file(source)
            return
    system.mv(source, target)
