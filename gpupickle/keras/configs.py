"""Spell a model as the JSON that Keras 2 or Keras 3 builds it from."""

from collections import defaultdict
from typing import Any

from gpupickle.keras.graph import Call, Graph, Layer, Tensor, map_tensors
from gpupickle.keras.usercode import function_entry, is_stock_function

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
