"""HDF5 files of named arrays, and Keras's files, which only `gpupickle.keras` makes a model of."""

from typing import Any, NamedTuple

import numpy as np

from gpupickle.errors import (
    LoadError,
    TooLargeError,
    as_damage,
    require,
)
from gpupickle.files.signatures import KERAS_ATTRIBUTES, KERAS_KEYS
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.unpickling.session import Session

NAME_ATTRIBUTE = "name"  # of a dataset whose array's name HDF5 would not take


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
    h5py = require("h5py", "an HDF5 file")
    source = source.spooled()
    start, size = source.position, (source.size or 0) - source.position
    part = source.part(start, size)
    with as_damage("its HDF5 structure is truncated or damaged"), h5py.File(part.file, "r") as root:
        is_keras = bool(KERAS_ATTRIBUTES & {*root.attrs})
        found = {} if is_keras else _arrays(root, h5py, session, size)
    if is_keras:
        session.found("containers", "Keras HDF5", instead_of="HDF5")
        source.seek(start)
        return read_keras(source, session)
    source.seek(start + size)
    return found


def _arrays(root: Any, h5py: Any, session: Session, size: int) -> dict[str, Array]:
    datasets: list[Any] = []
    # This follows hard links only, and so never leaves the file.
    root.visititems(lambda _, node: datasets.append(node) if type(node) is h5py.Dataset else None)
    if any(dataset.is_virtual or dataset.external for dataset in datasets):
        raise LoadError("it keeps some of its arrays in other files")
    limit = session.options.limits.decompressed(size)
    if sum(dataset.nbytes for dataset in datasets) > max(limit, size):
        raise TooLargeError.past(limit)
    return {str(d.attrs.get(NAME_ATTRIBUTE, d.name[1:])): np.asarray(d[()]) for d in datasets}
