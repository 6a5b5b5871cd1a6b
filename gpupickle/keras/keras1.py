"""Respell Keras 1 layers and arrays as Keras 2 has them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupickle.keras import stock
from gpupickle.keras.archive import Arrays
from gpupickle.keras.graph import Layer, Tensor, refusal

_KINDS = {
    r"(Atrous)?Convolution(\dD)": r"Conv\2",
    r"SeparableConvolution2D": "SeparableConv2D",
    r"Deconvolution2D": "Conv2DTranspose",
    r"TimeDistributedDense": "Dense",
}
_OPTIONS = {
    "bias": "use_bias",
    "p": "rate",
    "sigma": "stddev",
    "input_dtype": "dtype",
    "inner_activation": "recurrent_activation",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "nb_filter": "filters",
    "border_mode": "padding",
    "subsample": "strides",
    "subsample_length": "strides",
    "stride": "strides",
    "atrous_rate": "dilation_rate",
    "pool_length": "pool_size",
    "length": "size",
    "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer",
    "b_regularizer": "bias_regularizer",
    "W_constraint": "kernel_constraint",
    "b_constraint": "bias_constraint",
}
_EMBEDDING_OPTIONS = {
    "W_regularizer": "embeddings_regularizer",
    "W_constraint": "embeddings_constraint",
}
_KERNEL_SIZE = ("filter_length", "nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_OBSOLETE = ("init", "inner_init", "forget_bias_init", "consume_less", "input_length", "mode")
_FORMATS = {"tf": "channels_last", "th": "channels_first"}
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}

_ROLES = {
    "W": "kernel",
    "U": "recurrent_kernel",
    "b": "bias",
    "running_mean": "moving_mean",
    "running_std": "moving_variance",  # it always held the variance
    "alphas": "alpha",
}
_VARIABLE = re.compile(
    r"(?P<direction>(for|back)ward_)?(?P<layer>.+?)_(?P<role>[WUb]|gamma|beta|running_mean"
    r"|running_std|alphas|(depth|point)wise_kernel)(_(?P<gate>[ifcozrh]))?(?P<number>_\d+)?(:\d+)?"
)
_GATE_ORDER = "ifcozrh"

# Notes left in a config until `upgrade_graphs` acts on them.
_COSINE, _OUTPUT_SHAPE = "keras1 cosine", "keras1 output shape"


def is_old(model: Layer) -> bool:
    """Whether Keras 1 described a model. It alone wrote this option, on every input."""
    return any("input_dtype" in layer.config for layer in model.walk())


def upgrade_configs(model: Layer) -> None:
    orderings = {x.config["dim_ordering"] for x in model.walk() if "dim_ordering" in x.config}
    for layer in model.walk():
        for pattern, kind in _KINDS.items():
            layer.kind = re.sub(f"^{pattern}$", kind, layer.kind)
        if stock.is_stock(layer) and layer.kind != "Lambda":
            _respell(layer, orderings)
        elif "input_dtype" in layer.config:
            layer.config["dtype"] = layer.config.pop("input_dtype")


def upgrade_merge(layer: Layer) -> None:
    """Replace a `Merge`, which lasted until Keras 2.1."""
    old = layer.config
    mode, axes = old["mode"], old.get("dot_axes")
    if old.get("mode_type", "raw") != "raw":
        layer.kind = "Lambda"
        layer.config = {"function": mode, "function_type": old["mode_type"]}
        layer.config["arguments"] = old.get("arguments", {})
    elif mode == "concat":
        layer.kind, layer.config = "Concatenate", {"axis": old["concat_axis"]}
    elif mode == "dot":
        layer.kind, layer.config = "Dot", {"axes": axes}
    elif mode == "cos":
        layer.kind, layer.config = "Dot", {"axes": axes, "normalize": True, _COSINE: True}
    else:
        layer.kind, layer.config = _MERGES[mode], {}


def _respell(layer: Layer, orderings: set[str]) -> None:
    old, kind = layer.config, layer.kind
    if old.get("mode", 0) != 0:
        raise refusal(layer, f"normalizes in mode {old['mode']}, which later Keras lacks")
    if kind == "Embedding":
        options = _OPTIONS | _EMBEDDING_OPTIONS
        obsolete: tuple[str, ...] = (*_OBSOLETE, "dropout")
    else:
        options = _OPTIONS | {"output_dim": "units"}
        obsolete = (*_OBSOLETE, *_KERNEL_SIZE, "input_dim", "dim_ordering", "output_shape")
    new = {options.get(key, key): value for key, value in old.items() if key not in obsolete}
    if size := [old[key] for key in _KERNEL_SIZE if key in old]:
        new["kernel_size"] = size
    if "dim_ordering" in old:
        new["data_format"] = _FORMATS[old["dim_ordering"]]
    elif re.fullmatch(r"(ZeroPadding|Cropping|UpSampling|SpatialDropout)[23]D", kind):
        if len(orderings) > 1:
            raise refusal(layer, "does not record which of the model's two axis orders it has")
        new["data_format"] = _FORMATS[next(iter(orderings), "tf")]
    if kind.startswith("ZeroPadding"):
        new["padding"] = _padding(old["padding"], kind)
    if kind == "Conv2DTranspose":
        new[_OUTPUT_SHAPE] = old["output_shape"]
    for key, value in new.items():
        if key.endswith(("_regularizer", "_constraint")) and value:
            new[key] = _penalty(value)
    layer.config = new


def _padding(padding: Any, kind: str) -> Any:
    if isinstance(padding, dict):
        sides = ("top", "bottom", "left", "right")[2 * (kind == "ZeroPadding1D") :]
        padding = [padding.get(f"{side}_pad", 0) for side in sides]
    is_four_sided = kind == "ZeroPadding2D" and len(padding) == 4
    return [padding[:2], padding[2:]] if is_four_sided else padding


def _penalty(old: dict[str, Any]) -> dict[str, Any]:
    config = {"max_value" if key == "m" else key: old[key] for key in old if key != "name"}
    return {"class_name": "L1L2" if "l1" in old else old["name"], "config": config}


def upgrade_names(arrays: Arrays) -> Arrays:
    """Turn `dense_1_W:0` into `dense_1/kernel`, and join the arrays of separate gates."""
    found: dict[str, dict[str, NDArray[Any]]] = {}
    for name, array in arrays:
        gate = ""
        if parts := _VARIABLE.fullmatch(name):
            scope, gate = parts["layer"] + (parts["number"] or ""), parts["gate"] or ""
            role = _ROLES.get(parts["role"], parts["role"])
            name = (
                f"{scope}/{parts['direction']}/{role}" if parts["direction"] else f"{scope}/{role}"
            )
        elif "/" not in name:  # of a custom layer, which by habit also put its own name first
            name = re.sub(r"^(.+?_\d+)_", r"\1/", name)
        found.setdefault(name, {})[gate] = array
    return [(name, _joined(parts)) for name, parts in found.items()]


def _joined(gates: dict[str, NDArray[Any]]) -> NDArray[Any]:
    parts = [gates[gate] for gate in sorted(gates, key=_GATE_ORDER.index)]
    return np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]


def upgrade_arrays(model: Layer) -> None:
    for leaf in model.leaves():
        for layer, span in stock.shares(leaf):
            for index in span:
                name, array = leaf.arrays[index]
                leaf.arrays[index] = name, _kernel(layer, array) if array.ndim > 2 else array
            if layer.kind == "PReLU":  # the config leaves this out
                shape = leaf.arrays[span[0]][1].shape
                layer.config["shared_axes"] = [i + 1 for i, n in enumerate(shape) if n == 1] or None


def _kernel(layer: Layer, kernel: NDArray[Any]) -> NDArray[Any]:
    """Put the axes of a convolution's kernel in today's order: space, input, output."""
    if "Conv" not in layer.kind:
        return kernel
    if layer.kind == "Conv1D":
        is_space_first = kernel.shape[:2] == (*layer.config["kernel_size"], 1)
        return (kernel if is_space_first else kernel.transpose(2, 3, 1, 0))[:, 0]
    if layer.config["data_format"] == "channels_first":
        kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
    return kernel.swapaxes(2, 3) if layer.kind == "Conv2DTranspose" else kernel


def upgrade_graphs(model: Layer) -> None:
    """Add what a Keras 1 layer did beyond its successor."""
    for graph in model.graphs():
        for call in graph.calls():
            layer, output = call.layer, Tensor(call)
            if _COSINE in layer.config:
                graph.replace(
                    output,
                    graph.add("Reshape", f"{layer.name}_axis", [output], target_shape=[1, -1]),
                )
    for layer in model.walk():
        layer.config.pop(_COSINE, None)
        if layer.kind == "Conv2DTranspose" and _OUTPUT_SHAPE in layer.config:
            _check_output_shape(layer, layer.config.pop(_OUTPUT_SHAPE))


def _check_output_shape(layer: Layer, shape: list[int]) -> None:
    """Refuse a size that the stride does not give, since the size can no longer be chosen."""
    config = layer.config
    sizes = shape[-2:] if config["data_format"] == "channels_first" else shape[-3:-1]
    for size, kernel, stride in zip(sizes, config["kernel_size"], config["strides"], strict=True):
        if (size - (max(kernel - stride, 0) if config["padding"] == "valid" else 0)) % stride:
            raise refusal(layer, f"has an output_shape, {shape}, that later Keras cannot give")
