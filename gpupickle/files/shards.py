"""Replace a model that is one file, or shards with an index, all at once.

Readers take the single file if there is one, and otherwise the shards that the index names. So no
shard is touched while the index names it. Where the usual names are taken, new shards get names
with a tag, and the new index makes them the model. They then take the usual names too, and a
second index says so.

Stores have no locks. Instead each writer leaves a marker in the folder while it works, and then
looks for those of others. Of two writers at least one sees the other, so at most one is *alone*,
and only that one may touch the usual names. Any other keeps the names with its tag.
"""

import contextlib
import errno
import functools
import json
import operator
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Sequence

from gpupickle.files import atomic
from gpupickle.files.disk import sync_folder
from gpupickle.files.location import Fill, Local, Location, Permissions
from gpupickle.files.temporary import TEMPORARY, temporary_name

MakeIndex = Callable[[list[str]], bytes]  # from the names of the shards
_WRITING, _REMOVING = "writing-shards", "removing-shards"


class Shards:
    """The shards that `index` names, and that stand in for the file `whole`."""

    def __init__(self, whole: Location, index: Location) -> None:
        self._whole, self._index, self._folder = whole, index, whole.parent()
        self._stem, self._extension = os.path.splitext(whole.name)
        self._pattern = re.compile(
            rf"{re.escape(self._stem)}-[0-9]{{5,}}-of-[0-9]{{5,}}"
            rf"(?:\.gpupickle-(?P<tag>[0-9a-f]{{12}}))?{re.escape(self._extension)}"
        )
        self._key = f"-{zlib.crc32(os.fsencode(whole.name)):08x}"  # in this model's markers
        self._tag = ""  # this writer's
        self._is_alone = False
        self._spared: set[str] = set()  # shards that stay although the index does not name them

    def indexed(self) -> list[Location]:
        """The index and the shards that it names, if it is one."""
        names = self._in_use()
        return [self._index, *map(self._folder.child, sorted(names))] if names else []

    def listed(self) -> list[Location]:
        """The files that are named as shards of this model, whether or not an index has them."""
        return [self._folder.child(name) for name in self._listed()]

    def untagged(self) -> list[Location]:
        """Those of them that have the usual names."""
        return [self._folder.child(name) for name, tag in self._listed().items() if not tag]

    def sweep(self) -> None:
        """Remove what killed writers have left. Nothing here fails a save."""
        with contextlib.suppress(Exception):
            markers = [self._folder.child(marker[0]) for marker in self._markers()]
            if any(map(atomic.is_abandoned, markers)):
                self._in_turn(_WRITING, self._spared.clear)
                atomic.sweep(self._folder)
            else:
                self._remove_unused(tagged=True)

    def write(
        self,
        fills: Sequence[Fill],
        make_index: MakeIndex,
        checking: contextlib.AbstractContextManager[None],
    ) -> None:
        """Write shards and their index. What was there stays unless `checking` ends well."""
        old = [*self.indexed(), *self.untagged(), self._whole]
        for file in old:
            atomic.check_writable(file)
        permissions = strictest(old)
        sync = permissions is not None  # a local model is being replaced

        def put(file: Location, fill: Fill) -> None:
            atomic.replace(file, fill, sync, permissions, sweeps=False)
            file.evict()

        def commit(shards: list[Location]) -> None:
            names = [shard.name for shard in shards]
            index = make_index(names)
            try:
                put(self._index, lambda file: file.write(index))
            except BaseException as error:
                if not isinstance(self._index, Local):  # the request may still arrive
                    self._spared.update(names)
                    if not isinstance(error, Exception):  # Ctrl-C: leave no doubt that it has
                        put(self._index, lambda file: file.write(index))
                raise

        def work() -> None:
            shards = usual = self._named(len(fills), "")
            taken = self._in_use()
            if not self._is_alone or any(each.name in taken or each.exists() for each in usual):
                shards = self._named(len(fills), f".gpupickle-{self._tag}")
            with checking:
                for shard, fill in zip(shards, fills, strict=True):
                    put(shard, fill)
            self._check_for_removers(self._look())
            commit(shards)
            if self._whole.exists():
                with contextlib.suppress(FileNotFoundError):
                    self._whole.remove()
            self._spared.clear()
            if self._is_alone and shards is not usual:
                with contextlib.suppress(Exception):  # it is saved, and tagged names do as well
                    self._duplicate(shards, usual)
                    commit(usual)
                    self._spared.clear()

        atomic.sweep(self._folder)
        self._in_turn(_WRITING, work)

    def remove(self) -> None:
        """Remove the index and the shards, now that the single file holds a newer model."""

        def work() -> None:
            if self._is_alone and self._whole.exists():
                self._spared.clear()
                self._index.discard()

        self._in_turn(_REMOVING, work)

    def _named(self, count: int, tag: str) -> list[Location]:
        names = (f"{self._stem}-{n:05}-of-{count:05}" for n in range(1, count + 1))
        return [self._folder.child(name + tag + self._extension) for name in names]

    def _duplicate(self, shards: list[Location], usual: list[Location]) -> None:
        for shard, second in zip(shards, usual, strict=True):
            second.evict()
            shard.duplicate(second)
        if isinstance(self._folder, Local):  # the names must be on the disk before their index
            sync_folder(self._folder.path)

    def _in_turn(self, role: str, work: Callable[[], None]) -> None:
        """Do some work under a marker, and then remove the shards that nothing names."""
        marker = self._folder.child(temporary_name(role + self._key))
        self._tag = marker.name.removesuffix(".tmp").rpartition("-")[2]
        self._spared.clear()
        self._spared.update({shard.name for shard in self.untagged()} - self._in_use())

        def finish() -> None:
            if self._is_alone:
                self._remove_unused(tagged=False)
            self._is_alone = False
            marker.discard()
            self._remove_unused(tagged=True)

        try:
            marker.create(permissions=Permissions(0o600)).close()
            self._look()
            work()
            finish()  # here and not in a `finally`, so that it is done again after Ctrl-C
        except BaseException:
            finish()
            raise

    def _look(self) -> list[re.Match[str]]:
        """Return the markers of other writers. If there is none, this one is alone from now on."""
        markers = self._markers()
        if all(marker["tag"] != self._tag for marker in markers):  # and its shards may be gone too
            message = "its folder does not list a file that this save has put there"
            raise OSError(errno.ESTALE, f"{self._whole.shown} was not replaced: {message}")
        others = [marker for marker in self._living(markers) if marker["tag"] != self._tag]
        self._is_alone |= not others
        return others

    def _check_for_removers(self, others: list[re.Match[str]]) -> None:
        """Give way to a writer that is about to remove the index, or no model would be left."""
        for marker in others:
            if marker["of"] == _REMOVING + self._key:
                raise OSError(
                    errno.EBUSY,
                    f"another program is replacing {self._whole.shown}: try again. "
                    f"If it was killed, delete {self._folder.child(marker[0]).shown}",
                )

    def _remove_unused(self, tagged: bool) -> None:
        """Remove the shards, tagged or not, that the index does not name and never will.

        The order matters: a writer whose shard is listed, and whose marker is then gone, has
        already written any index that it will. Beside a damaged index, every shard stays.
        """
        with contextlib.suppress(Exception):
            shards = {name: tag for name, tag in self._listed().items() if bool(tag) == tagged}
            if shards:
                writing = {marker["tag"] for marker in self._living(self._markers())}
                for name in shards.keys() - self._read_index() - self._spared:
                    if shards[name] not in writing:
                        self._folder.child(name).discard()

    def _listed(self) -> dict[str, str | None]:
        """The tag of each file that is named as a shard of this model."""
        matches = map(self._pattern.fullmatch, self._names())
        return {match[0]: match["tag"] for match in matches if match}

    def _markers(self) -> list[re.Match[str]]:
        roles = _WRITING + self._key, _REMOVING + self._key
        matches = map(TEMPORARY.fullmatch, self._names())
        return [match for match in matches if match and match["of"] in roles]

    def _living(self, markers: list[re.Match[str]]) -> list[re.Match[str]]:
        return [each for each in markers if not atomic.is_abandoned(self._folder.child(each[0]))]

    def _names(self) -> list[str]:
        try:
            return self._folder.names()
        except FileNotFoundError:  # a store has no empty folders
            return []

    def _in_use(self) -> set[str]:
        """The names in the index. One that is damaged has none."""
        try:
            return self._read_index()
        except (ValueError, LookupError, TypeError, AttributeError):
            return set()

    def _read_index(self) -> set[str]:
        try:
            names = json.loads(self._index.read())["weight_map"].values()
        except FileNotFoundError:
            return set()
        return set(map(posixpath.normpath, names))


def strictest(files: Sequence[Location]) -> Permissions | None:
    """Permissions that let nobody in whom one of the files keeps out."""
    found = [each for file in files if (each := file.permissions())]
    if not found:
        return None
    mode = functools.reduce(operator.and_, (each.mode for each in found))
    return min(found, key=lambda each: each.mode & 0o077)._replace(mode=mode)
