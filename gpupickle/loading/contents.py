"""What a file holds, found by a load that imports and calls nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpupickle.arrays.file_memory import ChecksumError
from gpupickle.arrays.lazy import LazyArray, read_together
from gpupickle.errors import as_damage, warn
from gpupickle.files.progress import progress_bar
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.loading import detect
from gpupickle.loading.hdf5 import Named
from gpupickle.loading.lazy import LeftInFile, damage_error
from gpupickle.loading.pickles import may_be_pickle
from gpupickle.objects.find_arrays import named_arrays
from gpupickle.unpickling.options import Imports, LoadOptions
from gpupickle.unpickling.session import Session


class Contents:
    """A file's objects, made of stand-ins and of lazy arrays that need the file to stay open."""

    def __init__(self, source: Source, **options: Any) -> None:
        """`options` are those of `load`."""
        self.source = source
        self.session = session = Session(LoadOptions.of(imports=Imports.NONE, **options))
        self.objects: list[Any] = []
        self._left = session.local(LeftInFile)
        session.limit_opcodes(source)
        with session:
            while not self.objects or detect.has_more(source):
                if self.objects and not (detect.is_known(source) or may_be_pickle(source.head())):
                    warn(f"{source.name} ends in bytes of no known format, which were passed over")
                    break
                obj, source = detect.read(source, session)
                self.objects.append(obj)

    def arrays(self) -> dict[str, Any]:
        """The arrays by name: each a `LazyArray`, or a NumPy array that a pickle had inline."""
        value = self.objects if len(self.objects) > 1 else self.objects[0]
        if isinstance(value, Named):
            return value.arrays
        with as_damage("a model in the file is not put together as one is"):
            return named_arrays(value)

    def read_arrays(self) -> dict[str, Array]:
        """Read every array, and check the whole file."""
        arrays = self.arrays()
        lazy = {name: array for name, array in arrays.items() if isinstance(array, LazyArray)}
        with self.checking():
            arrays.update(zip(lazy, read_together(list(lazy.values())), strict=True))
        return arrays

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Name any array that the block finds damaged, and after it check what it left unread."""
        try:
            yield
        except ChecksumError:
            self.check()
            raise
        self.check()

    def check(self) -> None:
        """Test every checksum that has not passed yet, and name the arrays that fail."""
        memories = self._left.memories
        total = sum(check.stop - check.start for memory in memories for check in memory.checks)
        with progress_bar(self.session.options.progress, "Checking", total) as bar:
            spans = [
                (m, check.start, check.stop) for m in memories for check in m.failed_checks(bar)
            ]
        if spans:
            raise damage_error(self.arrays(), spans)
