"""Open an HDF5 file that is not trusted, and tell Keras's files from others."""

import contextlib
import functools
import math
import pickletools
import re
import warnings
import weakref
from typing import Any

from gpupickle.errors import LoadError, require
from gpupickle.files.limits import Budget
from gpupickle.files.source import Source

_KERAS_ATTRIBUTES = {"model_config", "layer_names", "layer_names0"}
_KERAS_KEYS = ("_is_group", "keras_version", "model_weights", "optimizer_weights")
_BOOKKEEPING = re.compile("PROTO|FRAME|MEMOIZE|.*PUT|.*UNICODE|MARK|.*TUPLE|NONE")
_OPENING = re.compile("((STACK_)?GLOBAL NEWOBJ|(GLOBAL ){3}REDUCE) (EMPTY_)?DICT ")
_CHUNK_CACHE = 16 << 20


def is_hdf5(head: bytes) -> bool:
    return head.startswith(b"\x89HDF\r\n\x1a\n")


def is_keras_pickle(head: bytes) -> bool:
    """Whether a pickle is one object whose state opens as that of a Keras 2.2 model does.

    That state is the tree of its HDF5 file.
    """
    if not any(key.encode() in head for key in _KERAS_KEYS):
        return False
    steps = ""
    with contextlib.suppress(ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes in what may be any kind of file
        for opcode, argument, _ in pickletools.genops(head):
            if steps.endswith("DICT ") and isinstance(argument, str):
                return argument in _KERAS_KEYS and bool(_OPENING.fullmatch(steps))
            if not _BOOKKEEPING.fullmatch(opcode.name):
                steps += opcode.name + " "
    return False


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
