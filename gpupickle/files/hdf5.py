"""Open an HDF5 file that is not trusted, and tell whether Keras wrote it."""

import functools
import math
import weakref
from typing import Any

from gpupickle.errors import LoadError, require
from gpupickle.files.limits import Budget
from gpupickle.files.source import Source

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
KERAS_KEYS = ("_is_group", "keras_version", "model_weights", "optimizer_weights")  # of its pickles

_KERAS_ATTRIBUTES = {"model_config", "layer_names", "layer_names0"}
_CHUNK_CACHE = 16 << 20


class HDF5File:
    """The rest of a source that can seek. It stays open for as long as it is referred to."""

    def __init__(self, source: Source, budget: Budget) -> None:
        self.h5py = require("h5py", "an HDF5 file")
        self._size = (source.size or 0) - source.position
        self._budget, self._admitted, self._spent = budget, 0, 0
        file = source.part(source.position, self._size).file
        self.root = self.h5py.File(file, "r", rdcc_nbytes=_CHUNK_CACHE)
        self.dataset = functools.lru_cache(1)(self.root.__getitem__)  # each has a cache of its own
        self.close = weakref.finalize(self, self.root.close)

    @property
    def is_keras(self) -> bool:
        return bool(_KERAS_ATTRIBUTES & {*self.root.attrs})

    def admit(self, dataset: Any) -> None:
        """Raise unless a dataset may be read: it is in this file, and within the limits."""
        if dataset.is_virtual or dataset.external:
            raise LoadError(f"its array {dataset.name!r} is stored in another file")
        # A chunk is expanded whole, however little of it the dataset uses.
        self._budget.check(math.prod(dataset.chunks or [0]) * dataset.dtype.itemsize - self._size)
        self._admitted += dataset.nbytes
        if self._admitted > self._size:
            self._budget.spend(self._admitted - self._spent)
            self._spent = self._admitted
