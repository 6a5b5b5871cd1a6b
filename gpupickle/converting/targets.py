"""The files that a conversion writes: one, or shards with an index as transformers writes it."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import ExistsError, OptionError, warn
from gpupickle.files.atomic import check_writable, write_atomically
from gpupickle.files.location import Fill, Location
from gpupickle.files.open import StorageOptions, locate
from gpupickle.files.shards import Shards, strictest
from gpupickle.loading.folder import SHARD_INDEX

Arrays = dict[str, LazyArray]
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?)B)?")


def shard_size(size: int | str) -> int:
    """The bytes in a size such as "5GB" or "500MiB"."""
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        number, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** " KMGT".index(prefix or " ")
        if nbytes := int(float(number) * unit):
            return nbytes
    raise OptionError(f"max_shard_size must be a size such as '5GB' or '500MiB', not {size!r}")


def split(arrays: Arrays, most: float) -> list[Arrays]:
    """Share the arrays out in order. One that is larger than `most` has a shard to itself."""
    shards: list[Arrays] = [{}]
    room = most
    for name, array in arrays.items():
        if array.nbytes > room and shards[-1]:
            shards.append({})
            room = most
        shards[-1][name] = array
        room -= array.nbytes
    return shards


class Target:
    """The path or URL to write to, and what may not be lost there."""

    def __init__(self, path: str, force: bool, storage_options: StorageOptions) -> None:
        self.path = path
        self.sources: Sequence[str | Location] = ()  # the files that are being read
        self._force = force
        self._options = storage_options
        self._file = locate(path, storage_options).uncached()
        self._index = self._file.beside(self._file.name + SHARD_INDEX)
        self._shards = Shards(self._file, self._index)

    def check(self) -> None:
        """Raise unless the target itself may be written."""
        self._check([self._file])

    def make_folder(self) -> None:
        self._file.parent().make_folder()

    def write(self, fill: Fill, checking: contextlib.AbstractContextManager[None]) -> None:
        """Write one file. What was there stays unless `checking` ends well.

        With `force` it also takes the place of shards of its name, unless they are its source.
        """

        def fill_and_check(sink: Any) -> None:
            with checking:
                fill(sink)

        self.make_folder()
        old: list[Location] = []
        with contextlib.suppress(Exception):  # one may be allowed to write here, and not to read
            old = self._shards.indexed()
            self._sweep()
        is_joining = self._source_among(old) is not None
        if replaces := bool(old) and self._force and not is_joining:
            for file in old:
                check_writable(file)
        permissions = strictest([*old, self._file])
        write_atomically(self._file, fill_and_check, replaces or None, permissions)
        if replaces:
            self._shards.remove()
        elif old and not is_joining:
            warn(
                f"{self._index.shown} and its shards are from an earlier save, and a reader may "
                f"take them in place of {self.path}: delete them, or pass --force (force=True)"
            )

    def write_shards(
        self,
        shards: list[Arrays],
        write: Callable[[Arrays, Any], None],
        checking: contextlib.AbstractContextManager[None],
    ) -> None:
        """Write shards and their index. What was there stays unless `checking` ends well."""
        self.make_folder()
        self._sweep()
        self._check([self._index, *self._shards.indexed(), *self._shards.untagged()])
        fills = [functools.partial(write, shard) for shard in shards]
        self._shards.write(fills, functools.partial(_index, shards), checking)

    def _sweep(self) -> None:
        if self._source_among(self._shards.listed()) is None:
            self._shards.sweep()

    def _check(self, files: list[Location]) -> None:
        if source := self._source_among(files):
            raise OptionError(f"{source.shown} is the source itself; choose another name")
        if not self._force and (old := next(filter(Location.exists, files), None)):
            raise ExistsError(f"{old.shown} exists; pass --force (force=True) to replace it")

    def _source_among(self, files: list[Location]) -> Location | None:
        places = (locate(x, self._options) if isinstance(x, str) else x for x in self.sources)
        sources = {source.uncached().identity() for source in places} - {None}
        return next((file for file in files if file.identity() in sources), None)


def _index(shards: list[Arrays], files: list[str]) -> bytes:
    arrays = [array for shard in shards for array in shard.values()]
    index = {
        "metadata": {
            "total_parameters": sum(math.prod(array.shape) for array in arrays),
            "total_size": sum(array.nbytes for array in arrays),
        },
        "weight_map": {name: f for f, shard in zip(files, shards, strict=True) for name in shard},
    }
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
