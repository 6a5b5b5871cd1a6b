"""Read what an old Keras stored, from HDF5 or from a Keras 2.2 pickle, running none of it."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpupickle.errors import DamagedFileError, LoadError
from gpupickle.files.hdf5 import HDF5File, is_hdf5, is_keras_pickle
from gpupickle.files.limits import Budget, Limits
from gpupickle.files.source import Source
from gpupickle.unpickling.safe import loop_for
from gpupickle.unpickling.session import Session

Arrays = list[tuple[str, NDArray[Any]]]

_PICKLE_HEAD = 4096


@dataclass
class Archive:
    """A file's content, before any of it is interpreted."""

    version: str
    config: Any
    training: Any
    groups: dict[str, Arrays]  # every top-level layer, with its arrays in stored order
    has_optimizer_state: bool
    from_theano: bool

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(number) for number in re.findall(r"\d+", self.version)[:3])


def is_standalone(version: str) -> bool:
    """Whether the old `keras` package wrote a file, and not TensorFlow's copy of it."""
    return not version.endswith("-tf") and version < "2.4"


def is_keras(file: BinaryIO) -> bool:
    """Whether `read` is the way to read a file. The position is kept."""
    start = file.tell()
    try:
        head = file.read(_PICKLE_HEAD)
        if not is_hdf5(head):
            return is_keras_pickle(head)
        file.seek(start)
        return HDF5File(Source(file), Budget(Limits())).is_keras
    except OSError:
        return False
    finally:
        file.seek(start)


def read(source: Source, budget: Budget) -> Archive:
    """Read the rest of a source that can seek."""
    head = source.head(_PICKLE_HEAD)
    if is_hdf5(head):
        with contextlib.closing(HDF5File(source, budget)) as file:
            return _archive(_Group(file.root, file))
    if is_keras_pickle(head):
        return _archive(_Dict(vars(_unpickle(source, budget)), budget))
    raise LoadError(
        "this is neither a Keras HDF5 file nor a Keras 2.2 pickle. "
        "Open a .keras file or a SavedModel with Keras itself."
    )


def _archive(root: "_Group | _Dict") -> Archive:
    config, training = root.value("model_config"), root.value("training_config")
    weights = root.group("model_weights") if config is not None else root
    if config is None and not _names(weights, "layer_names"):
        raise LoadError("this HDF5 file holds neither a Keras model nor Keras weights.")
    groups = {}
    for layer in _names(weights, "layer_names"):
        group = weights.group(layer)
        groups[layer] = [(_unmangled(x), group.array(x)) for x in _names(group, "weight_names")]
    names = [name for arrays in groups.values() for name, _ in arrays]
    version = _text(root.value("keras_version") or "1")  # Keras 1 stamped no weights-only file
    backend = root.value("backend")
    return Archive(
        version=version,
        config=None if config is None else json.loads(_text(config)),
        training=None if training is None else json.loads(_text(training)),
        groups=groups,
        has_optimizer_state=root.has("optimizer_weights"),
        # Keras 1 names no backend, but only TensorFlow ends a variable's name with ":0".
        from_theano=_text(backend) == "theano" if backend else not any(":" in n for n in names),
    )


def _names(group: "_Group | _Dict", key: str) -> list[str]:
    """Read a list of names, which Keras splits over numbered attributes when it is long."""
    whole = group.value(key)
    chunks = [] if whole is None else [whole]
    while whole is None and (chunk := group.value(f"{key}{len(chunks)}")) is not None:
        chunks.append(chunk)
    return [_text(name) for chunk in chunks for name in chunk]


def _unmangled(name: str) -> str:
    """Keras 2.3 stores a second `fc/bias:0` as `b'fc/bias:0'_2`. Number the scope instead."""
    return re.sub(r"^b'(.*)(/[^/]*)'(_\d+)$", r"\1\3\2", name)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _numeric(dtype: Any, name: str) -> None:
    if dtype.kind not in "biufc":
        raise DamagedFileError(f"the Keras array {name!r} is not numeric: its dtype is {dtype}.")


@dataclass
class _Group:
    """An HDF5 group, without the links by which a file can make its reader open other files."""

    node: Any
    file: HDF5File

    def has(self, key: str) -> bool:
        return key in self.node

    def value(self, key: str) -> Any:
        return self.node.attrs.get(key)

    def group(self, key: str) -> "_Group":
        return _Group(self._child(key), self.file)

    def array(self, key: str) -> NDArray[Any]:
        dataset = self._child(key)
        self.file.admit(dataset)
        _numeric(dataset.dtype, key)
        return np.asarray(dataset[()])

    def _child(self, path: str) -> Any:
        node = self.node
        for step in filter(None, path.split("/")):
            link = node.get(step, getlink=True)
            if link is None:
                raise DamagedFileError(f"the Keras file lists {path!r}, but does not hold it.")
            if type(link).__name__ != "HardLink":
                raise LoadError(f"{path!r} is a link, which Keras never writes.")
            node = node[step]
        return node


@dataclass
class _Dict:
    """The same tree as a pickle holds it. Each array is a second pickle, under a marked key."""

    node: Mapping[str, Any]
    budget: Budget

    def has(self, key: str) -> bool:
        return key in self.node

    def value(self, key: str) -> Any:
        return self.node.get(key)

    def group(self, key: str) -> "_Dict":
        return _Dict(self.node[key], self.budget)

    def array(self, key: str) -> NDArray[Any]:
        stored = self.node[key]
        if isinstance(stored, str):
            stored = stored.encode("latin1")
        array = np.asarray(
            _unpickle(Source.of(stored), self.budget) if isinstance(stored, bytes) else stored
        )
        _numeric(array.dtype, key)
        return array


def _unpickle(source: Source, budget: Budget) -> Any:
    """Load a pickle with stubs for its classes. Latin-1 keeps Python 2's bytes as they are."""
    with Session.lazy(encoding="latin1") as session:
        session.budget = budget
        return loop_for(source, session).load()
