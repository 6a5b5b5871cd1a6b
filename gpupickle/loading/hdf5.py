"""HDF5 files of named arrays, and Keras's files, which only `gpupickle.keras` makes a model of."""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.computed import Box
from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import (
    LoadError,
    TooLargeError,
    as_damage,
    require,
)
from gpupickle.files.signatures import KERAS_ATTRIBUTES, KERAS_KEYS
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.loading.lazy import LeftInFile
from gpupickle.unpickling.session import Session

NAME_ATTRIBUTE = "name"  # of a dataset whose array's name HDF5 would not take
_DAMAGED = "its HDF5 structure is truncated or damaged"
_CHUNK_CACHE = 16 << 20


class Named(NamedTuple):
    """All that an inert load gives of a Keras file: its weights, which have their names."""

    arrays: dict[str, Array]


def is_keras_pickle(head: bytes) -> bool:
    if not any(key.encode() in head for key in KERAS_KEYS):
        return False
    from gpupickle.keras.archive import is_model_pickle

    return is_model_pickle(head)


def read_keras(source: Source, session: Session) -> Named:
    if not session.is_inert:
        raise LoadError(
            "it is a Keras model file: open it with gpupickle.keras.load_model, "
            "or get its arrays with gpupickle.weights"
        )
    from gpupickle.keras.files import read_weights

    source = source.spooled()
    arrays = read_weights(source, limits=session.options.limits)
    source.seek(source.size or 0)
    return Named(arrays)


def read_hdf5(source: Source, session: Session) -> Any:
    source = source.spooled()
    start, size = source.position, (source.size or 0) - source.position
    with as_damage(_DAMAGED):
        file = _OpenFile(source.part(start, size))
        is_keras = bool(KERAS_ATTRIBUTES & {*file.root.attrs})
        found = {} if is_keras else _arrays(file, session, size)
    if is_keras:
        session.found("containers", "Keras HDF5", instead_of="HDF5")
        source.seek(start)
        return read_keras(source, session)
    source.seek(start + size)
    return found


class _OpenFile:
    """An HDF5 file that stays open for as long as one of its arrays may be read."""

    def __init__(self, source: Source) -> None:
        self.h5py = require("h5py", "an HDF5 file")
        self.root = self.h5py.File(source.file, "r", rdcc_nbytes=_CHUNK_CACHE)
        self._dataset = functools.lru_cache(1)(self.root.__getitem__)  # each has a cache of its own
        weakref.finalize(self, self.root.close)

    def values_in(self, path: str, box: Box) -> Any:
        with as_damage(f"its dataset {path!r} is damaged"):
            return self._dataset(path)[box]


def _arrays(file: _OpenFile, session: Session, size: int) -> dict[str, Array | LazyArray]:
    datasets: list[Any] = []
    # This follows hard links only, and so never leaves the file.
    file.root.visititems(
        lambda _, node: datasets.append(node) if type(node) is file.h5py.Dataset else None
    )
    if any(dataset.is_virtual or dataset.external for dataset in datasets):
        raise LoadError("it keeps some of its arrays in other files")
    limit = session.options.limits.decompressed(size)
    if sum(dataset.nbytes for dataset in datasets) > max(limit, size):
        raise TooLargeError.past(limit)
    found = {}
    while datasets:  # each is let go, with its cache, once it has been read
        dataset = datasets.pop()
        found[str(dataset.attrs.get(NAME_ATTRIBUTE, dataset.name[1:]))] = _array(
            file, dataset, session
        )
    return dict(reversed(found.items()))


def _array(file: _OpenFile, dataset: Any, session: Session) -> Array | LazyArray:
    """A dataset's values. An inert load leaves them in the file, if each has a fixed size."""
    dtype = dataset.dtype
    if not session.is_inert or not dataset.nbytes or dtype.hasobject or dtype.shape:
        return np.asarray(dataset[()])
    values_in = functools.partial(file.values_in, dataset.name)
    array = LazyArray.computed(dataset.shape, dtype, values_in)
    session.local(LeftInFile).decoded.append(array)
    return array
