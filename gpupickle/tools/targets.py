"""The files that a conversion writes: one, or shards with an index as transformers writes it."""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import ExistsError, OptionError, warn
from gpupickle.files import remote
from gpupickle.files.atomic import Fill
from gpupickle.files.open import StorageOptions, write_file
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
        self.sources: Sequence[str] = ()  # the files that are being read
        self._force = force
        self._options = storage_options

    def check(self, path: str) -> None:
        """Raise unless a file may be written."""
        if not self._exists(path):
            return
        if any(_is_same(path, source) for source in self.sources):
            raise OptionError(f"{path} is the source itself; choose another name")
        if not self._force:
            raise ExistsError(f"{path} exists; pass --force (force=True) to replace it")

    def write(self, fill: Fill, checking: contextlib.AbstractContextManager[None]) -> None:
        """Write one file. What was there stays unless `checking` ends well."""

        def fill_and_check(sink: Any) -> None:
            with checking:
                fill(sink)

        self._write(self.path, fill_and_check)

    def warn_of_old_shards(self) -> None:
        """After writing one file: say so if shards of the same name hold another model."""
        index = self.path + SHARD_INDEX
        if self._exists(index) and not any(_is_same(index, source) for source in self.sources):
            warn(
                f"{index} and its shards are from an earlier save, and a reader may take them in "
                f"place of {self.path}: delete them"
            )

    def write_shards(
        self,
        shards: list[Arrays],
        write: Callable[[Arrays, Any], None],
        checking: contextlib.AbstractContextManager[None],
    ) -> None:
        """Write shards and their index. What was there stays unless `checking` ends well."""
        stem, extension = os.path.splitext(self.path)
        count = len(shards)
        paths = [f"{stem}-{n:05}-of-{count:05}{extension}" for n in range(1, count + 1)]
        for path in (*paths, self.path + SHARD_INDEX):
            self.check(path)
        if not remote.is_url(self.path):
            os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)
        staged = {p: f"{p}.{os.urandom(6).hex()}.tmp" if self._exists(p) else p for p in paths}
        try:
            with checking:
                for shard, path in zip(shards, staged.values(), strict=True):
                    self._write(path, functools.partial(write, shard))
        except BaseException:
            for path in filter(self._exists, staged.values()):
                self._call("rm", os.remove, path)
            raise
        for path in (path for path in paths if staged[path] != path):
            self._call("mv", os.replace, staged[path], path)
        index = _index(dict(zip(paths, shards, strict=True)))
        self._write(self.path + SHARD_INDEX, lambda sink: sink.write(index))
        if self._exists(self.path):  # a reader would take it in place of the shards
            self._call("rm", os.remove, self.path)

    def _write(self, path: str, fill: Fill) -> None:
        write_file(path, fill, storage_options=self._options)

    def _exists(self, path: str) -> bool:
        return bool(self._call("exists", os.path.exists, path))

    def _call(self, method: str, local: Callable[..., Any], *paths: str) -> Any:
        """Call a method of the URL's file system, or for a local path, the function `local`."""
        if not remote.is_url(self.path):
            return local(*paths)
        systems, inner = zip(*(remote.locate(path, self._options) for path in paths), strict=True)
        return getattr(systems[0], method)(*inner)


def _is_same(one: str, other: str) -> bool:
    is_local = os.path.exists(one) and os.path.exists(other)
    return one == other or (is_local and os.path.samefile(one, other))


def _index(shards: dict[str, Arrays]) -> bytes:
    arrays = [array for shard in shards.values() for array in shard.values()]
    index = {
        "metadata": {
            "total_parameters": sum(math.prod(array.shape) for array in arrays),
            "total_size": sum(array.nbytes for array in arrays),
        },
        "weight_map": {name: os.path.basename(p) for p, shard in shards.items() for name in shard},
    }
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
