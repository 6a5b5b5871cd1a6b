"""HDF5 files of named arrays, and Keras's files, which only `gpupickle.keras` makes a model of."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.computed import Box
from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import LoadError, as_damage
from gpupickle.files.hdf5 import HDF5File
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.imports import ours
from gpupickle.loading.lazy import LazyBytes
from gpupickle.unpickling.session import Session

NAME_ATTRIBUTE = "name"  # of a dataset whose array's name HDF5 would not take
_DAMAGED = "its HDF5 structure is truncated or damaged"


class Named(NamedTuple):
    """All that a lazy load gives of a Keras file: its weights, which have their names."""

    arrays: dict[str, Array]


def read_keras(source: Source, session: Session) -> Named:
    if not session.is_lazy:
        raise LoadError(
            "it is a Keras model file: open it with gpupickle.keras.load_model, "
            "or get its arrays with gpupickle.weights"
        )
    source = source.spooled()
    arrays = ours("keras.files.read_weights")(source, limits=session.budget)
    source.seek(source.size or 0)
    return Named(arrays)


def read_hdf5(source: Source, session: Session) -> Any:
    source = source.spooled()
    start = source.position
    with as_damage(_DAMAGED):
        file = HDF5File(source, session.budget)
        found = None if file.is_keras else _arrays(file, session)
    if found is None:
        session.found("containers", "Keras HDF5", instead_of="HDF5")
        source.seek(start)
        return read_keras(source, session)
    source.seek(source.size or 0)
    return found


def _values_in(file: HDF5File, path: str, box: Box) -> Any:
    with as_damage(f"its dataset {path!r} is damaged"):
        return file.dataset(path)[box]


def _arrays(file: HDF5File, session: Session) -> dict[str, Array | LazyArray]:
    datasets: list[Any] = []
    # This follows hard links only, and so never leaves the file.
    file.root.visititems(
        lambda _, node: datasets.append(node) if type(node) is file.h5py.Dataset else None
    )
    for dataset in datasets:
        file.admit(dataset)
    found = {}
    while datasets:  # each is let go, with its cache, once it has been read
        dataset = datasets.pop()
        found[str(dataset.attrs.get(NAME_ATTRIBUTE, dataset.name[1:]))] = _array(
            file, dataset, session
        )
    return dict(reversed(found.items()))


def _array(file: HDF5File, dataset: Any, session: Session) -> Array | LazyArray:
    """A dataset's values. A lazy load leaves them in the file, if each has a fixed size."""
    dtype = dataset.dtype
    if not session.is_lazy or not dataset.nbytes or dtype.hasobject or dtype.shape:
        return np.asarray(dataset[()])
    values_in = functools.partial(_values_in, file, dataset.name)
    array = LazyArray.computed(dataset.shape, dtype, values_in)
    session.local(LazyBytes).decoded.append(array)
    return array
