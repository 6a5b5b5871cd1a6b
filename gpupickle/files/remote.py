"""Files behind fsspec URLs."""

import contextlib
import dataclasses
import inspect
import io
import os
import posixpath
import re
import urllib.parse
from collections.abc import Hashable, Mapping
from typing import Any

from gpupickle.errors import LoadError, require
from gpupickle.files.location import Fill, Local, Location, Permissions
from gpupickle.files.source import Pulled
from gpupickle.files.temporary import temporary_name

_CACHES = {"simplecache", "filecache", "blockcache", "cached"}
_S3, _GCS = {"s3", "s3a"}, {"gs", "gcs"}
_GLOB = re.compile(r"[*?[]")
_FIRST_READ = 64 << 10
_LARGEST_READ = 32 << 20
# What the stores call the field that tells one version of a file from the next, the surest first.
_VERSION_FIELDS = [
    *("generation", "ETag", "etag", "blob_id", "sha", "mtime", "LastModified", "Last-Modified"),
    *("last_modified", "modificationTime", "modify", "created"),
]


def locate_url(url: str, storage_options: Mapping[str, Any]) -> Location:
    """The place that a URL names.

    fsspec takes every ``::`` for a link in a chain. After the last scheme it is one only if that
    scheme opens another file, as in ``zip://model.pkl::archive.zip``. Otherwise it is hidden.
    """
    fsspec = require("fsspec", "a URL")
    chain, slashes, name = url.rpartition("://")
    colons = os.urandom(8).hex()
    if slashes and "::" in name:
        innermost = fsspec.get_filesystem_class(chain.rpartition("::")[2])
        if "fo" not in inspect.signature(innermost.__init__).parameters:
            name = name.replace("::", colons)
    system, path = fsspec.core.url_to_fs(chain + slashes + name, **storage_options)
    if _protocols(system) & _CACHES:  # or a folder would have another cache than a file in it
        system = type(system)(**{**system.storage_options, "fo": None})
    return _located(system, path.replace(colons, "::"), url)


def _located(system: Any, path: str, shown: str, caches: tuple[Any, ...] = ()) -> Location:
    if "file" in _protocols(system):
        return Local(path, shown, caches, system.auto_mkdir)
    return Remote(path, shown, caches, system)


def _protocols(system: Any) -> set[str]:
    protocol = type(system).protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)


@dataclasses.dataclass(eq=False, repr=False)
class Remote(Location):
    """A path in an fsspec file system.

    fsspec's ``rm``, ``mv``, ``cp`` and ``cat`` take ``run[1]`` for a pattern, so this calls their
    relatives for one file.
    """

    system: Any = None

    def _is_on(self, protocols: set[str]) -> bool:
        return bool(_protocols(self.system) & protocols)

    def _join(self, name: str) -> str:
        is_web = self._is_on({"http", "https"})  # where a path is still a URL
        return posixpath.join(self.path, urllib.parse.quote(name) if is_web else name)

    def _info(self) -> dict[str, Any]:
        """What the store says of this path now. Another process may have replaced it."""
        self.system.invalidate_cache(self.path)
        self.system.invalidate_cache(self.parent().path)
        info: dict[str, Any] = self.system.info(self.path)
        return info

    def uncached(self) -> Location:
        if not self._is_on(_CACHES):
            return self
        caches = (*self.caches, self.system)
        return _located(self.system.fs, self.path, self.shown, caches).uncached()

    def kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return "directory" if self._info()["type"] == "directory" else "file"
        return None

    def version(self) -> Hashable:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _version(self._info())
        return None

    def modified(self) -> float:
        return float(self.system.modified(self.path).timestamp())

    def identity(self) -> Hashable:
        return repr((type(self.system), sorted(self.system.storage_options.items()), self.path))

    def names(self, most: int | None = None) -> list[str]:
        self.system.invalidate_cache(self.path)
        paths = self.system.ls(self.path, detail=False)[:most]
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def open(self) -> Any:
        info = self._info()
        if info.get("size") is None:  # then it comes as the answer to one request
            return self.system.open(self.path, "rb")
        ranges = _Ranges(self, info["size"], _version(info))
        return io.BufferedReader(Pulled(info["size"], ranges.pull))

    def read(self) -> bytes:
        return bytes(self.system.cat_file(self.path))

    def create(self, will_sync: bool = False, permissions: Permissions | None = None) -> Any:
        # In a zonal bucket, an object would stay open to be appended to.
        options = {"finalize_on_close": True} if self._is_on(_GCS) else {}
        return self.system.open(self.path, "wb", **options)

    def make_folder(self) -> None:
        if not self._is_on(_S3 | _GCS):  # which need no folders, and might make a bucket
            self.system.makedirs(self.path, exist_ok=True)

    def rename(self, target: Location) -> None:
        if self._is_on(_GCS):
            self.system.mv_file(self.path, target.path)
            return
        if _GLOB.search(self.path + target.path):
            with contextlib.suppress(NotImplementedError):  # then its `mv` is a rename, as SFTP's
                self.duplicate(target)
                self.remove()
                return
        self.system.mv(self.path, target.path)

    def duplicate(self, target: Location) -> None:
        self.system.cp_file(self.path, target.path)

    def remove(self) -> None:
        self.system.rm_file(self.path)

    def upload(self, fill: Fill) -> bool:
        if not (self._is_on(_S3) or (self._is_on(_GCS) and not self._is_zonal())):
            return False
        upload = self.system.open(self.path, "wb", autocommit=False, block_size=_LARGEST_READ)
        try:
            fill(upload)
            upload.close()
            upload.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                upload.discard()
            upload.closed = True  # or it would be flushed when it is collected
            raise
        return True

    def _is_zonal(self) -> bool:
        """Whether this is in one of Google's buckets where the first write ends the old object.

        gcsfs shows that only by the class of a file that it opens. Nothing is sent for this one.
        """
        trial = self.system.open(self.beside(temporary_name(self.name)).path, "wb")
        trial.closed = True
        return type(trial).__name__ == "ZonalFile"


def _version(info: Mapping[str, Any]) -> Hashable:
    if info["type"] == "directory":
        return None
    return info.get("size"), next(filter(None, map(info.get, _VERSION_FIELDS)), None)


class _Ranges:
    """One version of a remote file, fetched in ranges that double while reading goes straight on.

    Each of fsspec's caches has one size of block, which is too large for a look at a file's ends
    or too small for the rest.
    """

    def __init__(self, file: Remote, size: int, version: Hashable) -> None:
        self._file, self._size, self._version = file, size, version
        self._start, self._block = 0, b""

    def pull(self, position: int, view: memoryview) -> int:
        at = position - self._start
        if not 0 <= at < len(self._block):
            goes_on = 0 <= at - len(self._block) < _FIRST_READ  # a zip's reader skips a few bytes
            ahead = 2 * len(self._block) if goes_on else 0
            nbytes = min(max(ahead, len(view), _FIRST_READ), _LARGEST_READ)
            self._block = b""
            self._block = self._fetch(position, min(position + nbytes, self._size))
            # A server that knows nothing of ranges sends the whole file.
            self._start = 0 if len(self._block) == self._size else position
            at = position - self._start
        count = min(len(view), len(self._block) - at)
        view[:count] = memoryview(self._block)[at : at + count]
        return count

    def _fetch(self, start: int, end: int) -> bytes:
        """Fetch a range, and then ask for the version, since fsspec has no conditional read."""
        try:
            block: bytes = self._file.system.cat_file(self._file.path, start=start, end=end)
        except Exception:  # a new version may be shorter
            self._check()
            raise
        self._check()
        return block

    def _check(self) -> None:
        if self._file.version() != self._version:
            raise LoadError("it has changed since it was opened: open it again")
