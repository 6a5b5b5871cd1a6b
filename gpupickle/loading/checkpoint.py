"""`Checkpoint`: what an open file holds, found by a load that imports and calls nothing."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from gpupickle.arrays.file_memory import ChecksumError
from gpupickle.arrays.lazy import LazyArray, read_together, record_of_host, slabs
from gpupickle.arrays.payloads import overlapping
from gpupickle.errors import DamagedFileError, as_damage, warn
from gpupickle.files.open import naming_errors
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.format.workers import progress_bar
from gpupickle.loading import detect
from gpupickle.loading.array_files import Metadata, NamedArrays
from gpupickle.loading.folder import OneRankError
from gpupickle.loading.joined import joined_among
from gpupickle.loading.lazy import LazyBytes, damage_error
from gpupickle.loading.pickles import may_be_pickle
from gpupickle.objects.arrays import ArrayFinder, part_at
from gpupickle.unpickling.session import Session

_MISSHAPEN = "a model in the file is not put together as one is"


def _read_objects(source: Source, session: Session) -> list[Any]:
    objects: list[Any] = []
    session.limit_by(source)
    with session:
        while not objects or detect.has_more(source):
            if objects and not (detect.is_known(source) or may_be_pickle(source.head())):
                warn(f"{source.name} ends in bytes of no known format, which were passed over")
                break
            obj, source = detect.read(source, session)
            objects.append(obj)
    return objects


class Checkpoint:
    """A file's objects, made of stubs and of lazy arrays that need the file to stay open."""

    def __init__(self, source: Source | NamedArrays, **options: Any) -> None:
        """`source` may be arrays that are in memory already. `options` are those of `load`."""
        self.session = session = Session.lazy(**options)
        self.metadata = session.local(Metadata)  # of a safetensors file
        self._left = session.local(LazyBytes)
        self._is_whole = True
        self._lock = threading.Lock()  # a file has one position
        self.name = "the weights" if isinstance(source, NamedArrays) else source.name
        self.objects = (
            [source] if isinstance(source, NamedArrays) else _read_objects(source, session)
        )
        self.origin = self._root()  # a Keras file's weights know the Keras that they were for

    @property
    def can_show_damage(self) -> bool:
        """Whether reading an array tests anything. A safetensors file, say, has no checksums."""
        return bool(self._left.decoded) or any(memory.checks for memory in self._left.memories)

    def select(self, key: str | None) -> None:
        """Keep only the part at `key`. Damage elsewhere in the file then goes unseen."""
        if key is not None:
            with as_damage(_MISSHAPEN):
                self.objects, self._is_whole = [part_at(self._root(), key)], False

    def arrays(self) -> dict[str, Any]:
        """The arrays by name: each a `LazyArray`, or a NumPy array that a pickle had inline."""
        return self.arrays_and_texts()[0]

    def arrays_and_texts(self) -> tuple[dict[str, Any], list[str]]:
        """The arrays, and the names of the object arrays of strings, which are not among them."""
        arrays, texts = self._find()
        if not all(joined.is_whole for joined in joined_among(arrays).values()):
            raise OneRankError()
        return arrays, texts

    def _find(self) -> tuple[dict[str, Any], list[str]]:
        if len(self.objects) == 1 and isinstance(self.objects[0], NamedArrays):
            return self.objects[0].arrays, []
        with as_damage(_MISSHAPEN):
            finder = ArrayFinder(self._root())
        return {name: found.array for name, found in finder.arrays.items()}, finder.texts

    def _root(self) -> Any:
        objects = [obj.arrays if isinstance(obj, NamedArrays) else obj for obj in self.objects]
        return objects if len(objects) > 1 else objects[0]

    def limit_copies(self, arrays: Mapping[str, Any]) -> None:
        """Raise if dense copies of these arrays would be past the limit.

        A view can repeat a few bytes any number of times, as an expanded tensor does.
        """
        records = list(map(record_of_host, arrays.values()))
        held = sum(high - low for _, low, high in overlapping(records))
        self.session.budget.check(sum(record.layout.nbytes for record in records) - held)

    def read_all(self, arrays: dict[str, Any]) -> dict[str, Array]:
        """Read the arrays, and check the whole file."""
        lazy = {name: array for name, array in arrays.items() if isinstance(array, LazyArray)}
        with self.checking():
            return arrays | dict(zip(lazy, read_together(list(lazy.values())), strict=True))

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Test the checksums of the one array that the block reads, and name it if they fail."""
        with self._lock, naming_errors(self.name):
            try:
                with self._testing():
                    yield
            except ChecksumError as error:
                raise DamagedFileError(
                    f"it is damaged: array {name!r} fails its checksum"
                ) from error

    @contextlib.contextmanager
    def _testing(self) -> Iterator[None]:
        """Test the checksums of what the block reads, by its end. That reads each byte once."""
        unfinished = self._left.unfinished
        unfinished.is_allowed = True
        try:
            yield
            unfinished.finish()
        finally:
            unfinished.is_allowed = False
            unfinished.clear()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Name any array that the block finds damaged, and after it check what it left unread."""
        try:
            with self._testing():
                yield
        except ChecksumError:
            self._test_checksums()
            raise
        if self._is_whole:
            self._test_checksums()

    def check(self) -> None:
        """Look for damage in the whole file."""
        self._test_checksums()
        for array in self._left.decoded:
            collections.deque(slabs(array), maxlen=0)

    def _test_checksums(self) -> None:
        """Test every checksum that has not passed yet, and name the arrays that fail."""
        memories = self._left.memories
        total = sum(check.stop - check.start for memory in memories for check in memory.checks)
        with progress_bar(self.session.options.progress, "Checking", total) as bar:
            spans = [
                (m, check.start, check.stop) for m in memories for check in m.failed_checks(bar)
            ]
        if spans:
            raise damage_error(self._find()[0], spans)
