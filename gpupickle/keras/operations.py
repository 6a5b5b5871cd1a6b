"""Turn the raw TensorFlow operations that tf.keras wrapped as layers into those of Keras 3."""

from typing import Any

from gpupickle.keras.graph import Call, Graph, Tensor

_UNARY = {"Abs": "Absolute", "Neg": "Negative"}
_UNARY |= {name: name for name in ("Exp", "Log", "Sqrt", "Square", "Tanh", "Sin", "Cos")}
_BINARY = {"Add": "Add", "AddV2": "Add", "Sub": "Subtract", "Mul": "Multiply", "Pow": "Power"}
_BINARY |= {"RealDiv": "TrueDivide", "Maximum": "Maximum", "Minimum": "Minimum"}
_ACTIVATIONS = {"Relu", "Relu6", "Sigmoid", "Softmax", "Softplus", "Elu", "Selu"}
_REDUCTIONS = {"Mean", "Sum", "Max", "Min", "Prod"}
_RESHAPINGS = {"Reshape": "newshape", "ExpandDims": "axis", "Transpose": "axes"}


def translate(graph: Graph, call: Call) -> None:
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
