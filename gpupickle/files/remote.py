"""Files behind fsspec URLs."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpupickle.errors import require
from gpupickle.files.source import RandomAccess

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_FIRST_READ = 64 << 10
_LARGEST_READ = 32 << 20
_UPLOADS_ARE_ATOMIC = {"s3", "s3a", "gs", "gcs"}  # nothing is replaced until one is committed


def is_url(file: object) -> bool:
    return isinstance(file, str) and bool(_URL.match(file))


def locate(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system of a URL, and the path within it."""
    found: tuple[Any, str] = require("fsspec", "a URL").url_to_fs(url, **(storage_options or {}))
    return found


class _Ranges(RandomAccess):
    """Each request is twice the size of the last, for as long as reading goes straight on."""

    def __init__(self, system: Any, path: str, size: int) -> None:
        super().__init__(size)
        self._system, self._path = system, path
        self._start, self._block = 0, b""

    def readinto(self, buffer: Any) -> int:
        view, at = memoryview(buffer).cast("B"), self._position - self._start
        if self._position >= self._nbytes:
            return 0
        if not 0 <= at < len(self._block):
            ahead = 2 * len(self._block) if at == len(self._block) else 0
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
    system.invalidate_cache(path)  # another process may have replaced it
    size = system.size(path)
    return (
        system.open(path, "rb") if size is None else io.BufferedReader(_Ranges(system, path, size))
    )


@contextlib.contextmanager
def open_to_write(url: str, storage_options: Mapping[str, Any] | None) -> Iterator[Any]:
    """Whatever the URL named before stays whole unless the block ends without an error."""
    system, path = locate(url, storage_options)
    protocols = {system.protocol} if isinstance(system.protocol, str) else {*system.protocol}
    if protocols & _UPLOADS_ARE_ATOMIC:
        upload = system.open(path, "wb", autocommit=False, block_size=_LARGEST_READ)
        try:
            yield upload
            upload.close()
            upload.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                upload.discard()
            upload.closed = True  # or it would be flushed when it is collected
            raise
        return
    temporary = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with system.open(temporary, "wb") as file:
            yield file
        system.mv(temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            system.rm(temporary)
        raise
