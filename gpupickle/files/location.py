"""The place of a file or a folder, and the few things that readers and writers do with one."""

import abc
import contextlib
import dataclasses
import itertools
import os
import stat
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Fill = Callable[[Any], object]  # writes the contents to an open binary file
_Place = TypeVar("_Place", bound="Location")

_DESCRIPTOR_FOLDERS = ("/dev/fd", "/proc/self/fd")
_RETRY_SECONDS = (0.01, 0.05, 0.2)


class Permissions(NamedTuple):
    """Who may use a local file."""

    mode: int
    owner: int = -1
    group: int = -1


@dataclasses.dataclass(repr=False)
class Location(abc.ABC):
    """A name on this machine or in a store, which is never taken for a pattern.

    :ivar path: the name, as its file system knows it.
    :ivar shown: what messages call it: the path or URL that the caller gave.
    :ivar caches: fsspec's caches that a write has to clear of this file.
    """

    path: str
    shown: str
    caches: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def parent(self: _Place) -> _Place:
        path, shown = os.path.dirname(self.path), self.shown.removesuffix(self.name)
        return dataclasses.replace(self, path=path, shown=shown)

    def child(self: _Place, name: str) -> _Place:
        path, shown = self._join(name), os.path.join(self.shown, name)
        return dataclasses.replace(self, path=path, shown=shown)

    def beside(self: _Place, name: str) -> _Place:
        return self.parent().child(name)

    def uncached(self) -> "Location":
        """This place in the store itself, which is where to write."""
        return self

    def evict(self) -> None:
        """Drop the cached copies of this file, or the next load would give the old model."""
        for cache in self.caches:
            with contextlib.suppress(FileNotFoundError):
                if "simplecache" in type(cache).protocol:  # it keeps no list from which to pop
                    os.unlink(os.path.join(cache.storage[-1], cache.hash_name(self.path)))
                else:
                    cache.pop_from_cache(self.path)

    def exists(self) -> bool:
        return self.kind() is not None

    def discard(self) -> bool:
        """Remove this file if that can be done, and return whether it was."""
        with contextlib.suppress(Exception):  # each file system has errors of its own
            self.remove()
            return True
        return False

    def permissions(self) -> Permissions | None:
        return None

    @abc.abstractmethod
    def _join(self, name: str) -> str: ...

    @abc.abstractmethod
    def kind(self) -> str | None:
        """Which of "file", "directory" and "other" is here, if any."""

    @abc.abstractmethod
    def version(self) -> Hashable:
        """What changes when this file is replaced. It is None if there is no file."""

    @abc.abstractmethod
    def modified(self) -> float: ...

    @abc.abstractmethod
    def identity(self) -> Hashable:
        """What is equal for two names of one file."""

    @abc.abstractmethod
    def names(self, most: int | None = None) -> list[str]:
        """What is in this folder now."""

    @abc.abstractmethod
    def open(self) -> Any:
        """Open this file to read. If it is replaced, no read gives bytes of its successor."""

    @abc.abstractmethod
    def read(self) -> bytes: ...

    @abc.abstractmethod
    def create(self, will_sync: bool = False, permissions: Permissions | None = None) -> Any:
        """Open a new file to write."""

    @abc.abstractmethod
    def make_folder(self) -> None: ...

    @abc.abstractmethod
    def rename(self, target: "Location") -> None:
        """Put this file in the place of `target`."""

    @abc.abstractmethod
    def duplicate(self, target: "Location") -> None:
        """Give this file a second name, without passing its bytes through this process."""

    @abc.abstractmethod
    def remove(self) -> None: ...

    def upload(self, fill: Fill) -> bool:
        """Write this file if its store replaces one in a single step. Returns whether it does."""
        return False


@dataclasses.dataclass(eq=False, repr=False)
class Local(Location):
    """A path on this machine. `makes_folder` is fsspec's ``auto_mkdir``."""

    makes_folder: bool = False

    def parent(self) -> "Local":
        folder = super().parent()
        return dataclasses.replace(folder, path=folder.path or os.curdir)

    def _join(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _status(self) -> os.stat_result | None:
        try:
            return os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def kind(self) -> str | None:
        if (status := self._status()) is None:
            return None
        kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
        return kinds.get(stat.S_IFMT(status.st_mode), "other")

    def version(self) -> Hashable:
        status = self._status()
        return version_of(status) if status and stat.S_ISREG(status.st_mode) else None

    def modified(self) -> float:
        return os.path.getmtime(self.path)

    def permissions(self) -> Permissions | None:
        if (status := self._status()) is None:
            return None
        return Permissions(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)

    def identity(self) -> Hashable:
        if (status := self._status()) is None:
            return None
        return status.st_dev, status.st_ino or os.path.realpath(self.path)  # some mounts have none

    def is_stream(self) -> bool:
        """Whether this is a pipe, a device or an open descriptor, such as ``/dev/stdout``."""
        if (kind := self.kind()) != "file":
            return kind is not None
        folders = {os.path.realpath(folder) for folder in _DESCRIPTOR_FOLDERS}
        link = os.path.abspath(self.path)
        while os.path.realpath(os.path.dirname(link)) not in folders:
            if not os.path.islink(link):
                return False
            link = os.path.join(os.path.dirname(link), os.readlink(link))
        return True

    def names(self, most: int | None = None) -> list[str]:
        with os.scandir(self.path) as entries:
            return [entry.name for entry in itertools.islice(entries, most)]

    def open(self) -> Any:
        return open(self.path, "rb")

    def read(self) -> bytes:
        return Path(self.path).read_bytes()

    def create(self, will_sync: bool = False, permissions: Permissions | None = None) -> Any:
        from gpupickle.files.disk import NewFile  # which no load needs

        if permissions is None:
            return NewFile(self.path, will_sync)
        file = NewFile(self.path, will_sync, 0o600)  # whoever opened it now could read it later
        if hasattr(os, "chown"):
            for owner in ((-1, permissions.group), (permissions.owner, -1)):
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.chown(self.path, *owner)
        with contextlib.suppress(OSError):  # some file systems have no modes
            os.chmod(self.path, permissions.mode)
        return file

    def make_folder(self) -> None:
        os.makedirs(self.path or ".", exist_ok=True)

    def rename(self, target: Location) -> None:
        for seconds in _RETRY_SECONDS:  # on Windows a virus scanner may hold either file open
            with contextlib.suppress(PermissionError):
                return os.replace(self.path, target.path)
            time.sleep(seconds)
        os.replace(self.path, target.path)

    def duplicate(self, target: Location) -> None:
        target.discard()
        os.link(self.path, target.path)

    def remove(self) -> None:
        os.unlink(self.path)


def version_of(status: os.stat_result) -> Hashable:
    """A local file's version. The inode is left out, since FUSE mounts number theirs anew."""
    return status.st_size, status.st_mtime_ns
