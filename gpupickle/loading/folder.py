"""A checkpoint that is a folder of files, here or behind a URL."""

import contextlib
import functools
import io
import os
import re
import urllib.parse
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from gpupickle.errors import DamagedFileError, LoadError, listing
from gpupickle.files.location import Local, Location, version_of
from gpupickle.files.open import (
    open_source,
)
from gpupickle.files.source import Pulled, Source

DISTRIBUTED_INDEX, MLFLOW_INDEX, SHARD_INDEX = ".metadata", "MLmodel", ".index.json"

# Any of these could lead out of the folder, here or on Windows, or is no name at all.
_ESCAPE = r"[\0\ud800-\udfff]|^[/\\]|^$|(^|[/\\])\.\.([/\\]|$)"


class OneRankError(LoadError):
    """A file has only one rank's share of its tensors."""

    def __init__(
        self,
        message: str = "it holds only one rank's part of a sharded model: "
        "open the folder that has the files of all ranks",
    ) -> None:
        super().__init__(message)

    def name_others(self, name: str, neighbours: Iterable[str]) -> None:
        """Add to the message which of the files beside the one called `name` go with it."""
        others = [x for x in neighbours if x != name and series_of(x) == series_of(name)]
        said = f"The others are {listing(others)}" if others else "No other lies beside it"
        self.args = (f"{self}. {said}",)


def series_of(name: str) -> str:
    """A file's name with "*" for its rank: the number after that word, or else the last one."""
    series, count = re.subn(r"(?i)(rank\D?)\d+", r"\1*", name)
    return series if count else re.sub(r"\d+(?=(-of-\d+)?\D*$)", "*", name, count=1)


class Folder(Source):
    """Takes the place of a file's source. It has no bytes, and its size is that of what is opened.

    `index` is the file in it that the caller named, if any. Each file is read only in the version
    that was first seen, so that a save to the folder meanwhile cannot give parts of two models.
    """

    def __init__(self, place: Location, index: str = "") -> None:
        super().__init__(io.BytesIO(), place.shown)
        self.index = index
        self.paths: list[Location] = []  # of the files that have been opened
        self._place = place
        self._versions: dict[str, Hashable] = {}
        self._stack = contextlib.ExitStack()
        # Only one file is open at a time, since there may be thousands.
        self._held: dict[str, Source] = {}
        self._kept: set[str] = set()

    def close(self) -> None:
        self._stack.close()
        self._held.clear()

    def release(self) -> None:
        """Close the file that was read last, and raise if it was written over meanwhile."""
        for name in self._held.keys() - self._kept:  # one that is kept is tested at each read
            self._check_held(name)
        self.close()

    def has(self, name: str) -> bool:
        return self._place.child(name).kind() == "file"

    def names(self, within: str = "") -> list[str]:
        """What is in the folder, or in a folder within it."""
        place = self._place.child(within) if within else self._place
        if within and place.kind() != "directory":
            return []
        return sorted(place.names())

    def used(self) -> list[str]:
        """The files that have been opened or required so far."""
        return [name for name, version in self._versions.items() if version is not None]

    def check_inside(self, name: Any, index: str) -> None:
        """Refuse a name from the file `index` that leads out of the folder.

        A link may lead to where the index itself really is, as in Hugging Face's cache.
        """
        # A store's server may take %2e for a dot.
        is_inside = type(name) is str and not re.search(_ESCAPE, urllib.parse.unquote(name))
        if is_inside and isinstance(self._place, Local):
            homes = self._real(""), os.path.dirname(self._real(index))
            is_inside = any(self._real(name).startswith(os.path.join(h, "")) for h in homes)
        if not is_inside:
            raise LoadError(
                f"its {index} names the file {name!r:.200}, which is outside its folder"
            )

    def require(self, names: Iterable[Any], index: str) -> None:
        """Raise unless each file that `index` names is in the folder, and note their versions.

        A save replaces the index before it touches a shard. So if the index is unchanged after
        this look at the shards, they belong to it.
        """
        for name in (names := list(names)):
            self.check_inside(name, index)
        absent = [name for name in names if self._first_version(name) is None]
        self._check(index, self._place.child(index).version())
        if absent:
            raise DamagedFileError(f"it lacks {listing(absent)}, which its {index} names")

    def open(self, name: str) -> Source:
        """Open a file, which stays open until another is. An error is for the caller to name."""
        self.release()
        file = self._place.child(name)
        self._first_version(name)
        try:
            source = self._stack.enter_context(open_source(file))
        finally:  # that it is gone, too, is a change
            self._check(name, file.version())
        self._held[name] = source
        if file not in self.paths:
            self.paths.append(file)
            self.size = (self.size or 0) + (source.size or 0)
        return source

    def keep(self, name: str) -> Source:
        """Open a file to be read at any later time, for which it is opened again if need be."""
        source = self.open(name)
        if source.size is None:
            return source.spooled()
        self._kept.add(name)
        file = Pulled(source.size, functools.partial(self._pull, name))
        return Source(io.BufferedReader(file), source.name, source.folder)

    def _pull(self, name: str, position: int, view: memoryview) -> int:
        (self._held.get(name) or self.open(name)).read_at(position, view)
        self._check_held(name)
        return len(view)

    def _first_version(self, name: str) -> Hashable:
        if name not in self._versions:
            self._versions[name] = self._place.child(name).version()
        return self._versions[name]

    def _check_held(self, name: str) -> None:
        """Find a write in place. A remote file tests its own version at each range."""
        if isinstance(self._place, Local):
            self._check(name, version_of(os.fstat(self._held[name].file.fileno())))

    def _check(self, name: str, version: Hashable) -> None:
        if version != self._first_version(name):
            raise LoadError(f"its file {name!r} has changed since it was opened: open it again")

    def _real(self, name: str) -> str:
        return os.path.realpath(self._place.child(name).path)


@contextlib.contextmanager
def naming_file(name: str) -> Iterator[None]:
    """Say in a `LoadError` which of a folder's files it is about."""
    try:
        yield
    except LoadError as error:
        error.args = (f"in its file {name!r}, {error}",)
        raise
