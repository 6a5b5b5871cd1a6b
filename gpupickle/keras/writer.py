"""Write a recovered model as Keras 2 or Keras 3 reads it: an HDF5 file, and the JSON within."""

import io
import json
from collections import defaultdict
from typing import Any

import numpy as np

from gpupickle.errors import require
from gpupickle.keras import stock
from gpupickle.keras.archive import Arrays
from gpupickle.keras.graph import Call, Graph, Layer, Tensor, map_tensors
from gpupickle.keras.usercode import function_entry, is_stock_function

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
            roles = stock.labels(stock.roles_of(leaf))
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


# The config

Config = dict[str, Any]

# Not layers, but what Keras 3 itself writes into a model for `keras.ops` calls.
OPERATION_MODULE = "keras.src.ops.numpy"


def spell(layer: Layer, keras: int) -> Config:
    config = {"name": layer.name} | {
        k: _option(k, v, layer, keras) for k, v in layer.config.items()
    }
    inner = {key: spell(child, keras) for key, child in layer.inner.items()}
    config |= {"cells": list(inner.values())} if layer.kind == "StackedRNNCells" else inner
    if layer.graph:
        config |= _Wiring(layer.graph, keras).spell()
        config.pop("dtype", None)
        if layer.trainable:  # in Keras 3 even True would be handed down to every layer
            config.pop("trainable", None)
    if layer.kind == "Lambda" and keras == 2:
        config = {"output_shape": None, "function_type": "function"} | config
        config["output_shape_type"] = "raw"
    spelled: Config = {"class_name": layer.kind, "config": config}
    if keras == 3 and layer.custom:
        return spelled | {"module": None, "registered_name": layer.kind}
    if keras == 3 and layer.is_operation:
        return spelled | {"module": OPERATION_MODULE, "registered_name": layer.kind}
    # A Sequential builds itself only if one of its layers is spelled the old way, with no module.
    if keras == 3 and layer.kind != "InputLayer":
        modules = {"Sequential": "keras", "Functional": "keras.src.models.functional"}
        spelled["module"] = modules.get(layer.kind, "keras.layers")
    return spelled


def _option(key: str, value: Any, layer: Layer, keras: int) -> Any:
    if key.endswith("_initializer") and isinstance(value, dict) and "config" in value:
        config = {name: item for name, item in value["config"].items() if name != "dtype"}
        if config.get("distribution") == "normal":
            config["distribution"] = "truncated_normal"
        return {"class_name": value["class_name"], "config": config}
    if keras == 2 or layer.custom:
        return value
    is_activation = key.endswith("activation") and isinstance(value, str)
    if key == "function" or (is_activation and not is_stock_function(value)):
        return function_entry(value)
    return value


class _Wiring:
    def __init__(self, graph: Graph, keras: int) -> None:
        self.graph, self.keras = graph, keras
        self.calls: dict[Layer, list[Call]] = defaultdict(list)
        for call in graph.calls():
            self.calls[call.layer].append(call)

    def spell(self) -> Config:
        graph = self.graph
        if graph.sequential:
            layers = graph.layers[not graph.has_input :]
            return {"layers": [spell(layer, self.keras) for layer in layers]}
        return {
            "layers": [self.entry(layer) for layer in graph.layers],
            "input_layers": self.ends(graph.inputs),
            "output_layers": self.ends(graph.outputs),
        }

    def entry(self, layer: Layer) -> Config:
        nodes = [self.node(call) for call in self.calls[layer] if call.sources]
        return spell(layer, self.keras) | {"name": layer.name, "inbound_nodes": nodes}

    def node(self, call: Call) -> Any:
        if self.keras == 2:
            kwargs = map_tensors(call.kwargs, self.reference)
            return [[*self.reference(x), kwargs] for x in call.inputs]
        inputs = map_tensors(call.inputs, self.placeholder)
        args = inputs if len(inputs) < 2 else [inputs]
        return {"args": args, "kwargs": map_tensors(call.kwargs, self.placeholder)}

    def placeholder(self, tensor: Tensor) -> Config:
        """Keras 3 demands a shape and a dtype here, but only uses the history."""
        config = {"shape": [], "dtype": "float32", "keras_history": self.reference(tensor)}
        return {"class_name": "__keras_tensor__", "config": config}

    def ends(self, tensors: list[Tensor]) -> list[Any]:
        references = [self.reference(tensor, is_end=True) for tensor in tensors]
        return references[0] if len(tensors) == 1 and self.keras == 3 else references

    def reference(self, tensor: Tensor, is_end: bool = False) -> list[Any]:
        layer = tensor.call.layer
        if self.keras == 2:  # whether a nested model's own construction counts as its call 0
            skipped = layer.graph is not None and layer.graph.has_input
        else:
            skipped = is_end and layer.kind == "Functional"
        return [layer.name, self.calls[layer].index(tensor.call) + skipped, tensor.slot]
