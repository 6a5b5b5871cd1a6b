"""`weights` and `open_weights`: the arrays of a model or a checkpoint, by name."""

import contextlib
import sys
import weakref
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray, as_lazy, is_raw, record_of_host, warn_of_raw
from gpupickle.arrays.library import ACCELERATORS
from gpupickle.errors import OptionError, WeightsError, require
from gpupickle.files.open import StorageOptions, is_path
from gpupickle.format.strides import Array, itemsize
from gpupickle.loading.array_files import NamedArrays
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.loading.detect import open_checkpoint
from gpupickle.loading.lazy import placed
from gpupickle.objects.arrays import ArrayFinder, Found, part_at
from gpupickle.unpickling.options import AUTO, LoadOptions
from gpupickle.unpickling.session import Session

_LIBRARIES = ("numpy", "torch", "cupy", "jax")


def weights(
    source: Any,
    *,
    key: str | None = None,
    library: str = "numpy",
    device: Any = AUTO,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """The arrays in a file, or a copy of a live object's weights, by name.

    A torch module's names are its ``state_dict`` keys. From a file (a path, a URL, a binary file
    or a checkpoint's folder) come all of its arrays, and nothing that it names is imported or
    called.

    :param key: the part to take, as a dotted path or a prefix of names, such as "state_dict".
        The names then lack that prefix.
    :param library: whose arrays to make: "numpy", "torch", "cupy" or "jax".
    :param device: where they go, as for `load`. A single device takes them all, even those that
        were saved on the host.
    """
    maker = _Maker(library, device)
    with checkpoint_of(source, key, storage_options, limits) as checkpoint:
        maker.prepare(checkpoint, arrays := checkpoint.arrays())
        found = checkpoint.read_all(arrays)
    for name, array in arrays.items():
        found[name] = maker.make(name, array, found[name])
    return found


def open_weights(
    source: Any,
    *,
    key: str | None = None,
    library: str = "numpy",
    device: Any = AUTO,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> "OpenWeights":
    """Open what `weights` would read, as a mapping that reads an array when it is asked for.

    Each look-up reads the array anew and tests its checksum. The attributes ``shapes`` and
    ``dtypes`` map the same names to tuples and to NumPy dtypes, and read nothing. Use the mapping
    in a ``with`` block, or call its ``close``. The arguments are those of `weights`.
    """
    maker = _Maker(library, device)
    with contextlib.ExitStack() as stack:
        checkpoint = stack.enter_context(checkpoint_of(source, key, storage_options, limits))
        maker.prepare(checkpoint, arrays := checkpoint.arrays())
        return OpenWeights(checkpoint, arrays, maker, stack.pop_all())


class OpenWeights(Mapping[str, Any]):
    """What `open_weights` returns."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        arrays: dict[str, Any],
        maker: "_Maker",
        files: contextlib.ExitStack,
    ) -> None:
        self.shapes = MappingProxyType({name: array.shape for name, array in arrays.items()})
        self.dtypes = MappingProxyType({name: array.dtype for name, array in arrays.items()})
        self._open: tuple[Checkpoint, dict[str, Any]] | None = checkpoint, arrays
        self._maker = maker
        self._close_files = weakref.finalize(self, files.close)

    def __getitem__(self, name: str) -> Any:
        checkpoint, arrays = behind(self)
        array = arrays[name]
        with checkpoint.reading(name):
            values = np.asarray(array) if isinstance(array, LazyArray) else array.copy()
        return self._maker.make(name, array, values)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        return f"<{'open' if self._open else 'closed'} weights: {len(self):,} arrays>"

    def __enter__(self) -> "OpenWeights":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file. The arrays that have been read stay valid."""
        self._open = None
        self._close_files()


def behind(opened: OpenWeights) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint that a mapping reads from, and its unread arrays."""
    if opened._open is None:
        raise WeightsError("these weights have been closed: read them inside the with block")
    return opened._open


class _Maker:
    """Makes the arrays of the library that the caller asked for, on their devices."""

    def __init__(self, library: str, device: Any) -> None:
        if library not in _LIBRARIES:
            raise OptionError(f"library must be one of {_LIBRARIES}, not {library!r}")
        require(library, f"library={library!r}")
        device = AUTO if device is None else device
        if library == "numpy" and str(device) not in ("auto", "cpu"):
            raise OptionError(f"NumPy's arrays cannot go to {device!r}: pass library='torch' too")
        if not (isinstance(device, Mapping) or str(device) in ("auto", "same")):
            device = dict.fromkeys(("cpu", *ACCELERATORS), device)
        self._library = library
        self._placer = Session(LoadOptions(device=device)).placer

    def prepare(self, checkpoint: Checkpoint, arrays: Mapping[str, Any]) -> None:
        """Raise, or warn, before anything is read."""
        if self._library == "numpy":
            warn_of_raw([n for n, x in arrays.items() if isinstance(x, LazyArray) and x.is_raw])
            return
        checkpoint.limit_copies(arrays)
        for device in {record_of_host(array).device for array in arrays.values()}:
            self._placer.locate(self._library, device)
        self._placer.placement.conclude()

    def make(self, name: str, array: Array | LazyArray, values: Array) -> Any:
        """Text, dates and structures stay NumPy's, since no other library has them."""
        if self._library == "numpy" or not as_lazy(array).is_numeric:
            return values
        try:
            return placed(array, values, self._placer, self._library)
        except (TypeError, ValueError) as error:
            raise WeightsError(f"{self._library} cannot hold {name}: {error}") from error


@contextlib.contextmanager
def checkpoint_of(
    source: Any,
    key: str | None,
    storage_options: StorageOptions,
    limits: Mapping[str, int] | None,
    also: Collection[str] = (),
) -> Iterator[Checkpoint]:
    """Open whatever a caller offers as weights: a file, a folder or a live object.

    Of a live object come copies of its weights, and of the arrays whose names end in one of `also`.
    """
    if is_path(source) or all(hasattr(type(source), name) for name in ("read", "close")):
        with open_checkpoint(source, storage_options) as opened:
            checkpoint = Checkpoint(opened, limits=limits)
            checkpoint.select(key)
            yield checkpoint
        return
    _check_live(source)
    finder = ArrayFinder(source if key is None else part_at(source, key))
    others = {name: f for name, f in finder.arrays.items() if name.rpartition(".")[2] in also}
    copies = {name: _copy(found) for name, found in (finder.weights | others).items()}
    no_limit = {"decompressed_bytes": sys.maxsize}  # it is no file
    yield Checkpoint(NamedArrays(copies), limits=no_limit)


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


def _copy(found: Found) -> Any:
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
