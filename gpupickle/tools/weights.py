"""`weights` and `open_weights`: the arrays of a model or a checkpoint, by name."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from gpupickle.arrays.devices import ACCELERATORS
from gpupickle.arrays.lazy import LazyArray, as_lazy, record_of_host, warn_of_raw
from gpupickle.errors import OptionError, WeightsError, require
from gpupickle.files.open import StorageOptions
from gpupickle.format.strides import Array
from gpupickle.loading.lazy import placed
from gpupickle.tools.sources import Offered, open_offered
from gpupickle.unpickling.options import LoadOptions
from gpupickle.unpickling.placement import AUTO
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
    with open_offered(source, key, storage_options, limits) as offered:
        maker.prepare(offered)
        found = offered.read_all()
    for name, array in offered.arrays.items():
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
        offered = stack.enter_context(open_offered(source, key, storage_options, limits))
        maker.prepare(offered)
        return OpenWeights(offered, maker, stack.pop_all())


class OpenWeights(Mapping[str, Any]):
    """What `open_weights` returns."""

    def __init__(self, offered: Offered, maker: "_Maker", files: contextlib.ExitStack) -> None:
        self.shapes = MappingProxyType({name: x.shape for name, x in offered.arrays.items()})
        self.dtypes = MappingProxyType({name: x.dtype for name, x in offered.arrays.items()})
        self._offered: Offered | None = offered
        self._maker = maker
        self._close_files = weakref.finalize(self, files.close)

    def __getitem__(self, name: str) -> Any:
        offered = offered_by(self)
        array = offered.arrays[name]
        with offered.reading(name):
            values = np.asarray(array) if isinstance(array, LazyArray) else array.copy()
        return self._maker.make(name, array, values)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        return f"<{'open' if self._offered else 'closed'} weights: {len(self):,} arrays>"

    def __enter__(self) -> "OpenWeights":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file. The arrays that have been read stay valid."""
        self._offered = None
        self._close_files()


def offered_by(opened: OpenWeights) -> Offered:
    if opened._offered is None:
        raise WeightsError("these weights have been closed: read them inside the with block")
    return opened._offered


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

    def prepare(self, offered: Offered) -> None:
        """Raise, or warn, before anything is read."""
        arrays = offered.arrays
        if self._library == "numpy":
            warn_of_raw([n for n, x in arrays.items() if isinstance(x, LazyArray) and x.is_raw])
            return
        if offered.contents:
            offered.contents.limit_copies(arrays)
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
