"""A checkpoint that is a folder of files, here or behind a URL."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gpupickle.arrays.lazy import listing
from gpupickle.errors import DamagedFileError, LoadError
from gpupickle.files import remote
from gpupickle.files.open import (
    File,
    StorageOptions,
    is_path,
    naming_errors,
    open_source,
    wait_for_saves,
)
from gpupickle.files.pulled import Pulled
from gpupickle.files.source import Source

DISTRIBUTED_INDEX, MLFLOW_INDEX, SHARD_INDEX = ".metadata", "MLmodel", ".index.json"

# Any of these could lead out of the folder, on Windows or within a URL.
_ESCAPE = re.compile(r"[\\:%?#\0\ud800-\udfff]|^/|^$|(^|/)\.\.(/|$)")


@contextlib.contextmanager
def open_checkpoint(file: File, storage_options: StorageOptions = None) -> Iterator[Source]:
    """Open a file to read. A folder, or the index of its shards, is opened as a `Folder`."""
    path = os.fsdecode(file) if isinstance(file, str | os.PathLike) else ""
    parent, name = os.path.split(path)
    wait_for_saves(file)
    if is_path(file) and re.search(r"\.index(\.\w+)?\.json$", name):
        wait_for_saves(parent)
        folder = Folder(parent, storage_options, name)
    elif is_path(file) and _is_folder(path, storage_options):
        folder = Folder(path, storage_options)
    else:
        with open_source(file, storage_options) as source:
            yield source
        return
    folder.name = path
    with contextlib.closing(folder), naming_errors(path):
        yield folder


def _is_folder(path: str, storage_options: StorageOptions) -> bool:
    if not remote.is_url(path):
        return os.path.isdir(path)
    system, inner = remote.locate(path, storage_options)
    return path.endswith("/") or system.info(inner)["type"] == "directory"


class Folder(Source):
    """Takes the place of a file's source. It has no bytes, and its size is that of what is opened.

    `index` is the file in it that the caller named, if any.
    """

    def __init__(self, path: str, storage_options: StorageOptions, index: str = "") -> None:
        super().__init__(io.BytesIO(), path)
        self.index = index
        self.paths: list[str] = []  # of the files that have been opened
        self._path, self._options = path, storage_options
        self._is_url = remote.is_url(path)
        self._stack = contextlib.ExitStack()
        self._held: Source | None = None  # only one is open at a time, since there may be thousands

    def close(self) -> None:
        self._stack.close()
        self._held = None

    def has(self, name: str) -> bool:
        if not self._is_url:
            return os.path.isfile(self._join(name))
        system, path = remote.locate(self._join(name), self._options)
        return bool(system.isfile(path))

    def names(self, within: str = "") -> list[str]:
        """What is in the folder, or in a folder within it."""
        path = self._join(within)
        if not self._is_url:
            return sorted(os.listdir(path)) if os.path.isdir(path) else []
        system, path = remote.locate(path, self._options)
        paths = system.ls(path, detail=False) if system.isdir(path) else []
        return sorted(os.path.basename(each.rstrip("/")) for each in paths)

    def check_inside(self, name: Any, index: str) -> None:
        """Refuse a name from the file `index` that leads out of the folder.

        A link may lead to where the index itself really is, as in Hugging Face's cache.
        """
        is_inside = type(name) is str and not _ESCAPE.search(name)
        if is_inside and not self._is_url:
            homes = os.path.realpath(self._path), os.path.dirname(self._real(index))
            is_inside = any(self._real(name).startswith(os.path.join(h, "")) for h in homes)
        if not is_inside:
            raise LoadError(
                f"its {index} names the file {name!r:.200}, which is outside its folder"
            )

    def require(self, names: Iterable[Any], index: str) -> None:
        """Raise unless each file that `index` names is in the folder."""
        for name in (names := list(names)):
            self.check_inside(name, index)
        if absent := [name for name in names if not self.has(name)]:
            raise DamagedFileError(f"it lacks {listing(absent)}, which its {index} names")

    def open(self, name: str) -> Source:
        """Open a file, which stays open until another is. An error is for the caller to name."""
        self.close()
        path = self._join(name)
        self._held = self._stack.enter_context(open_source(path, self._options))
        if path not in self.paths:
            self.paths.append(path)
            self.size = (self.size or 0) + (self._held.size or 0)
        return self._held

    def keep(self, name: str) -> Source:
        """Open a file to be read at any later time, for which it is opened again if need be."""
        source = self.open(name)
        if source.size is None:
            return source.spooled()
        file = Pulled(source.size, functools.partial(self._pull, name, _version(source)))
        return Source(io.BufferedReader(file), source.name, source.folder)

    def _pull(self, name: str, version: Any, position: int, view: memoryview) -> int:
        source = self._held
        if source is None or source.name != self._join(name):
            source = self.open(name)
            if _version(source) != version:
                self.close()
                raise LoadError(f"its file {name!r} has changed since it was opened")
        source.read_at(position, view)
        return len(view)

    def _join(self, name: str) -> str:
        return (
            f"{self._path.rstrip('/')}/{name}" if self._is_url else os.path.join(self._path, name)
        )

    def _real(self, name: str) -> str:
        return os.path.realpath(self._join(name))


def _version(source: Source) -> Any:
    """What changes when a file is replaced."""
    if source.descriptor is None:
        return source.size
    return source.size, os.fstat(source.descriptor).st_mtime_ns


@contextlib.contextmanager
def naming_file(name: str) -> Iterator[None]:
    """Say in a `LoadError` which of a folder's files it is about."""
    try:
        yield
    except LoadError as error:
        error.args = (f"in its file {name!r}, {error}",)
        raise
