"""The named arrays of whatever a caller offers as weights: a file, a folder or a live object."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.file_memory import ChecksumError
from gpupickle.arrays.lazy import LazyArray, as_lazy, is_raw
from gpupickle.errors import DamagedFileError, OptionError, WeightsError
from gpupickle.files.open import StorageOptions, is_path, naming_errors
from gpupickle.format.strides import Array, itemsize
from gpupickle.loading.contents import Contents
from gpupickle.loading.folder import open_checkpoint
from gpupickle.loading.hdf5 import Named
from gpupickle.objects.find_arrays import ArrayFinder, Found
from gpupickle.objects.keys import part_at


class Offered:
    """Arrays by name. Those of a file are unread, and those of a live object are copies."""

    def __init__(self, arrays: dict[str, Any], contents: Contents | None = None) -> None:
        self.arrays = arrays
        self.contents = contents
        self.origin = arrays  # a Keras file's weights know the Keras that they were for
        self._lock = threading.Lock()  # a file has one position

    @property
    def can_show_damage(self) -> bool:
        return self.contents is not None and self.contents.can_show_damage

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Test the checksums of the array that the block reads, and name it if they fail."""
        if self.contents is None:
            yield
            return
        with self._lock, naming_errors(self.contents.source.name):
            try:
                with self.contents.reading():
                    yield
            except ChecksumError as error:
                raise DamagedFileError(
                    f"it is damaged: array {name!r} fails its checksum"
                ) from error

    def read_all(self) -> dict[str, Array]:
        if self.contents is not None:
            return self.contents.read_arrays()
        return {name: np.asarray(array) for name, array in self.arrays.items()}


@contextlib.contextmanager
def open_offered(
    source: Any,
    key: str | None,
    storage_options: StorageOptions,
    limits: Mapping[str, int] | None,
    also: Collection[str] = (),
) -> Iterator[Offered]:
    """Of a live object come its weights, and the arrays whose names end in one of `also`."""
    if is_path(source) or all(hasattr(type(source), name) for name in ("read", "close")):
        with open_checkpoint(source, storage_options) as opened:
            contents = Contents(opened, limits=limits)
            whole = contents.objects[0]
            contents.select(key)
            offered = Offered(contents.arrays(), contents)
            if isinstance(whole, Named):
                offered.origin = whole.arrays
            yield offered
        return
    _check_live(source)
    finder = ArrayFinder(source if key is None else part_at(source, key))
    others = {name: f for name, f in finder.arrays.items() if name.rpartition(".")[2] in also}
    yield Offered({name: _copy(found) for name, found in (finder.weights | others).items()})


def _check_live(source: Any) -> None:
    """Refuse what is surely meant as files, and would pass for an object with no weights."""
    if isinstance(source, bytes | bytearray | memoryview):
        raise OptionError("source is bytes: pass io.BytesIO(source) to read them as a file")
    is_listing = isinstance(source, list | tuple | set | frozenset)
    if isinstance(source, Iterator) or (is_listing and source and all(map(is_path, source))):
        raise OptionError(
            "source must be one file, folder or object, not several: "
            "for the shards of a checkpoint, pass their folder or their index file"
        )


def _copy(found: Found) -> Array | LazyArray:
    try:
        values = found.accessor.get(found.array)
    except ValueError as error:
        raise WeightsError(f"cannot read {found.name}: {error}") from error
    if (dtype := dtype_name_of(found.array)) and is_raw(dtype):  # which the copy cannot tell
        array = as_lazy(values)
        return array.viewed(array.record.layout._replace(dtype=dtype))
    return values


def dtype_name_of(array: Any) -> str:
    """Our name for the dtype of any library's array of numbers, or "" if it has none."""
    dtype = getattr(array, "dtype", "")
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    try:
        itemsize(name)
    except ValueError:
        return ""
    return name
