"""Write a recovered model as an HDF5 file that Keras itself opens."""

import io
import json
from typing import Any

import numpy as np

from gpupickle.errors import require
from gpupickle.keras import names, stock
from gpupickle.keras.archive import Arrays
from gpupickle.keras.graph import Layer

VERSIONS = {2: "2.15.0", 3: "3.0.0"}
_ATTRIBUTE_BYTES = 60_000  # HDF5 allows an attribute 64 KiB


def image(version: str, groups: dict[str, Arrays], config: Any = None, training: Any = None) -> Any:
    """Return the bytes of a file. With no `config` it is a weights-only file."""
    buffer = io.BytesIO()
    with require("h5py", "writing a Keras file").File(buffer, "w") as root:
        weights = root if config is None else root.create_group("model_weights")
        for node in (root, weights):
            node.attrs.update(keras_version=version, backend="tensorflow")
        for key, value in (("model_config", config), ("training_config", training)):
            if value is not None:
                root.attrs[key] = json.dumps(value)
        _write_names(weights, "layer_names", list(groups))
        for layer, arrays in groups.items():
            group = weights.require_group(layer)
            _write_names(group, "weight_names", [name for name, _ in arrays])
            for name, array in arrays:
                group[name] = array
    return buffer.getbuffer()


def _write_names(group: Any, key: str, listed: list[str]) -> None:
    array = np.array([name.encode() for name in listed], dtype="S")
    if array.nbytes <= _ATTRIBUTE_BYTES:
        group.attrs[key] = array
        return
    for index, chunk in enumerate(np.array_split(array, array.nbytes // _ATTRIBUTE_BYTES + 1)):
        group.attrs[f"{key}{index}"] = chunk


def groups_of(model: Layer) -> dict[str, Arrays]:
    """One group for each top-level layer, with its arrays as Keras reads them: trainable first."""
    groups = {}
    for layer in model.children:
        leaves = layer.leaves()
        trainable: Arrays = []
        others: Arrays = []
        for leaf, scope in zip(leaves, stock.labels(leaf.name for leaf in leaves), strict=True):
            roles = stock.labels(names.roles_of(leaf))
            arrays = [
                (f"{scope}/{role}:0", x) for role, (_, x) in zip(roles, leaf.arrays, strict=True)
            ]
            count = _trainable_count(leaf)
            trainable += arrays[:count]
            others += arrays[count:]
        if not layer.is_operation:
            groups[layer.name] = trainable + others
    return groups


def _trainable_count(leaf: Layer) -> int:
    if not all(layer.trainable for layer in leaf.walk()):
        return 0
    roles = stock.roles(leaf)
    fixed = leaf.fixed if roles is None else len(stock.STATISTICS.intersection(roles))
    return len(leaf.arrays) - fixed
