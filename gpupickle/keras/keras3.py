"""Respell Keras 2 layers for Keras 3, and make up for what it computes differently."""

import copy
import re
from typing import Any

import numpy as np

from gpupickle.keras import stock
from gpupickle.keras.graph import Call, Graph, Layer, Tensor, refusal

# hard_sigmoid rose by 0.2 a unit, and now rises by 1/6. A larger argument makes up for that.
_STEEPER = 0.2 * 6

# By the kinds of layer: options that are gone, with the value that makes them harmless.
_ANY = object()
_GONE: dict[str, dict[str, Any]] = {
    r".*": {"batch_input_shape": _ANY, "time_major": False, "ragged": False},
    r".*(RNN|GRU|LSTM)(Cell|2D)?": {"implementation": _ANY, "num_constants": _ANY},
    r"Embedding": {"input_length": _ANY},
    r"(Separable|Depthwise)Conv.D": {
        f"kernel_{what}": _ANY for what in ("initializer", "regularizer", "constraint")
    },
    r"SpatialDropout.D": {"noise_shape": _ANY, "trainable": _ANY},
    r"BatchNormalization": {"renorm": False, "virtual_batch_size": None},
}
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}, "ThresholdedReLU": {"theta": "threshold"}}
REMOVED = re.compile(r"LocallyConnected[12]D|TensorFlowOpLayer|AddLoss|AddMetric")
_ADVICE = "Recover the model for tf_keras instead, with keras=2"
IN_PLACE = "open it with gpupickle.keras.load_model"


def upgrade(model: Layer) -> None:
    for leaf in model.leaves():
        steepen_arrays(leaf)
    for graph in model.graphs():
        for call in graph.calls():
            _upgrade_call(graph, call)
    for layer in model.walk():
        _respell(layer)
        layer.name = layer.name.replace("/", "_")


def steepen_arrays(leaf: Layer, steps: int = 1) -> None:
    """Scale the weights that feed a `hard_sigmoid` for Keras 3, or back with `steps=-1`."""
    for layer, span in stock.shares(leaf) if steps else []:
        factors = _gate_factors(layer)
        if not span or set(factors) == {1}:
            continue
        for index in span[layer.kind.startswith("Separable") :]:
            name, array = leaf.arrays[index]
            scale = np.repeat(factors, array.shape[-1] // len(factors))
            leaf.arrays[index] = name, (array * scale**steps).astype(array.dtype)


def _gate_factors(layer: Layer) -> list[float]:
    gate, output = (
        _STEEPER if layer.config.get(key) == "hard_sigmoid" else 1
        for key in ("recurrent_activation", "activation")
    )
    if "LSTM" in layer.kind and output != 1:  # it also squashes the cell, which has no weights
        raise refusal(
            layer, f"has hard_sigmoid as its activation, which Keras 3 changed. {_ADVICE}"
        )
    if "LSTM" in layer.kind:
        return [gate, gate, 1, gate]
    return [gate, gate, output] if "GRU" in layer.kind else [output]


def _upgrade_call(graph: Graph, call: Call) -> None:
    layer = call.layer
    if layer.kind == "TensorFlowOpLayer" and not layer.custom:
        _translate(graph, call)
    if layer.kind == "Bidirectional" and "backward_layer" not in layer.inner:
        _add_backward_layer(layer)
    if layer.core.kind == "Activation" and layer.core.config["activation"] == "hard_sigmoid":
        dtype = layer.config.get("dtype")
        scaled = graph.add(
            "Rescaling", f"{layer.name}_slope", call.inputs, scale=_STEEPER, offset=0.0, dtype=dtype
        )
        call.inputs = [scaled]
    is_recurrent = stock.RECURRENT.fullmatch(layer.kind) or layer.kind in ("RNN", "Bidirectional")
    if layer.config.get("num_constants"):
        raise refusal(layer, f"takes constants, which Keras 3 does not allow. {_ADVICE}")
    if is_recurrent and len(call.inputs) > 1:
        call.inputs, call.kwargs["initial_state"] = call.inputs[:1], call.inputs[1:]
    if layer.kind.endswith("Attention") and not layer.custom and layer.config.get("causal"):
        call.kwargs["use_causal_mask"] = True


def _add_backward_layer(layer: Layer) -> None:
    """Keras 3 makes the second direction go backwards even if the first one does."""
    forward = layer.inner["layer"]
    if forward.config.get("go_backwards"):
        backward = layer.inner["backward_layer"] = copy.deepcopy(forward)
        backward.name, backward.config["go_backwards"] = f"backward_{forward.name}", False


def refuse_frozen_conv_lstms(model: Layer) -> None:
    """Keras 3's own loader leaves a frozen ConvLSTM2D's cell to train."""
    for layer in model.children if model.trainable else []:
        refuse_frozen_conv_lstms(layer)
        if layer.kind == "ConvLSTM2D" and not layer.trainable:
            raise refusal(layer, f"is frozen, which Keras 3 cannot load. {_ADVICE}, or {IN_PLACE}")


def _respell(layer: Layer) -> None:
    if layer.graph or layer.is_operation:
        return
    config = layer.config
    if layer.kind == "InputLayer":
        config["batch_shape"] = config.pop("batch_input_shape")
    if layer.custom:
        config.pop("batch_input_shape", None)
        return
    if REMOVED.fullmatch(layer.kind):
        raise refusal(layer, f"is of a kind that Keras 3 lacks. {_ADVICE}")
    if layer.kind == "GaussianNoise" and config["stddev"] > 1:
        raise refusal(layer, f"has a stddev above 1, which Keras 3 does not allow. {_ADVICE}")
    for pattern, options in _GONE.items():
        for key in options.keys() & config.keys() if re.fullmatch(pattern, layer.kind) else ():
            if options[key] is _ANY or config[key] == options[key]:
                del config[key]
            else:
                raise refusal(layer, f"has {key}={config[key]!r}, which Keras 3 lacks. {_ADVICE}")
    for old, new in _RENAMED.get(layer.kind, {}).items():
        config[new] = config.pop(old)
    layer.kind = layer.kind.removeprefix("Thresholded")
    config.pop("causal", None)
    if isinstance(config.get("axis"), list) and layer.kind == "BatchNormalization":
        if len(config["axis"]) > 1:
            raise refusal(layer, f"normalizes over several axes, which Keras 3 cannot. {_ADVICE}")
        (config["axis"],) = config["axis"]


# The raw TensorFlow operations that tf.keras wrapped as layers

_UNARY = {"Abs": "Absolute", "Neg": "Negative"}
_UNARY |= {name: name for name in ("Exp", "Log", "Sqrt", "Square", "Tanh", "Sin", "Cos")}
_BINARY = {"Add": "Add", "AddV2": "Add", "Sub": "Subtract", "Mul": "Multiply", "Pow": "Power"}
_BINARY |= {"RealDiv": "TrueDivide", "Maximum": "Maximum", "Minimum": "Minimum"}
_ACTIVATIONS = {"Relu", "Relu6", "Sigmoid", "Softmax", "Softplus", "Elu", "Selu"}
_REDUCTIONS = {"Mean", "Sum", "Max", "Min", "Prod"}
_RESHAPINGS = {"Reshape": "newshape", "ExpandDims": "axis", "Transpose": "axes"}


def _translate(graph: Graph, call: Call) -> None:
    """Rewrite a call of a `TensorFlowOpLayer` in place, if Keras 3 has its equal."""
    layer = call.layer
    node = layer.config["node_def"]
    operands: list[Any] = list(call.inputs)
    for index, constant in sorted((int(i), x) for i, x in layer.config["constants"].items()):
        operands.insert(index, constant)
    name, attributes = node["op"], node.get("attr", {})
    x, *rest = operands
    is_static = not any(isinstance(operand, Tensor) for operand in rest)
    config: dict[str, Any] = {}
    arguments = {"x": x}
    if name in _ACTIVATIONS:
        layer.kind, layer.config = "Activation", {"activation": name.lower()}
        return
    if name == "ConcatV2" and operands[:-1] == call.inputs:
        layer.kind, layer.config = "Concatenate", {"axis": operands[-1]}
        return
    if name in _UNARY:
        kind = _UNARY[name]
    elif name in _BINARY:
        kind, arguments = _BINARY[name], {"x1": _operand(x), "x2": _operand(rest[0])}
    elif name in _REDUCTIONS and is_static:
        kind = name
        config = {"axis": rest[0], "keepdims": attributes.get("keep_dims", {}).get("b", False)}
    elif name in _RESHAPINGS and is_static:
        kind, config = name, {_RESHAPINGS[name]: rest[0]}
    elif name == "StridedSlice" and is_static:
        key = _key(rest, attributes)
        if ... in key[1:]:
            return
        if key[0] is ...:  # which Keras 3 cannot read from HDF5, so the axes are turned round
            x, key = graph.operate("Transpose", "turn", {"x": x}, axes=None), key[:0:-1]
            back = graph.operate("Transpose", "turn", {"x": Tensor(call)}, axes=None)
            graph.replace(Tensor(call), back)
        kind, arguments = "GetItem", {"x": x, "key": key}
    else:
        return
    layer.kind, layer.config, layer.is_operation = kind, config, True
    call.inputs, call.kwargs = [], arguments


def _operand(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return {"class_name": "__numpy__", "config": {"value": value, "dtype": "float32"}}


def _key(bounds: list[list[int]], attributes: dict[str, Any]) -> list[Any]:
    """The subscript that a `StridedSlice` stands for."""
    items: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(*bounds, strict=True)):
        flags = {k for k, v in attributes.items() if int(v.get("i", 0)) >> axis & 1}
        if "ellipsis_mask" in flags:
            items.append(...)
        elif "new_axis_mask" in flags:
            items.append(None)
        elif "shrink_axis_mask" in flags:
            items.append(start)
        else:
            limits = {"start": None if "begin_mask" in flags else start, "step": step}
            limits["stop"] = None if "end_mask" in flags else stop
            items.append({"class_name": "__slice__", "config": limits})
    return items[:-1] if items[1:] and items[-1] is ... else items
