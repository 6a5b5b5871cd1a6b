"""Bring layers up to the last Keras 2, which is tf_keras. Keras 3 starts from the result."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupickle.keras import stock
from gpupickle.keras.archive import Arrays, is_standalone
from gpupickle.keras.graph import Graph, Layer, Tensor, refusal

_CUDNN_GATES = (stock.GATES["GRU"], stock.GATES["LSTM"])


def upgrade_kinds(model: Layer) -> None:
    for layer in model.walk():
        if layer.kind in ("BatchNormalizationV1", "BatchNormalizationV2"):
            layer.kind = "BatchNormalization"
        if layer.kind.startswith("CuDNN") and stock.is_stock(layer):
            layer.kind = layer.kind.removeprefix("CuDNN")
            layer.config |= {"activation": "tanh", "recurrent_activation": "sigmoid"}
            layer.config |= {"reset_after": True} if layer.kind == "GRU" else {}
        if layer.kind in ("GRU", "GRUCell"):
            layer.config.setdefault("reset_after", False)
        layer.custom = not stock.is_stock(layer)


def upgrade_arrays(model: Layer) -> None:
    """Convert what CuDNN layers stored, whatever the architecture now calls them."""
    for leaf in model.leaves():
        for layer, span in stock.shares(leaf):
            arrays = leaf.arrays[span.start : span.stop]
            if layer.kind.removesuffix("Cell") in ("GRU", "LSTM") and _is_cudnn(arrays):
                _check_is_like_cudnn(layer)
                leaf.arrays[span.start : span.stop] = from_cudnn(arrays)


def _is_cudnn(arrays: Arrays) -> bool:
    """Only cuDNN has a flat bias that is twice as long as the kernels are wide."""
    shapes = [array.shape for _, array in arrays]
    if [len(shape) for shape in shapes] != [2, 2, 1]:
        return False
    (_, width), (units, recurrent_width), (length,) = shapes
    return width in [gates * units for gates in _CUDNN_GATES] and length == width + recurrent_width


def _check_is_like_cudnn(layer: Layer) -> None:
    wanted: dict[str, Any] = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    wanted |= {"reset_after": True} if "GRU" in layer.kind else {}
    if any(layer.config.get(key) != value for key, value in wanted.items()):
        options = ", ".join(f"{key}={value!r}" for key, value in wanted.items())
        raise refusal(layer, f"was trained as a CuDNN layer, so it needs {options}")


def from_cudnn(arrays: Arrays) -> Arrays:
    """Convert each run of three arrays that a CuDNN layer stored, and leave the rest."""
    if not arrays or not _is_cudnn(arrays[:3]):
        return arrays
    names, (kernel, recurrent, bias) = zip(*arrays[:3], strict=True)
    gates = kernel.shape[1] // len(recurrent)
    bias = bias.reshape(2, -1)
    converted: list[NDArray[Any]] = [
        np.hstack([block.T.reshape(block.shape, order="F") for block in np.hsplit(kernel, gates)]),
        np.hstack([block.T for block in np.hsplit(recurrent, gates)]),
        bias if gates == stock.GATES["GRU"] else bias.sum(axis=0),
    ]
    return [*zip(names, converted, strict=True), *from_cudnn(arrays[3:])]


def upgrade_layers(model: Layer, version: str) -> None:
    """Make explicit what the Keras that wrote the file did without saying."""
    _freeze_downwards(model)
    for layer in model.walk():
        if isinstance(dtype := layer.config.get("dtype"), str):
            layer.config["dtype"] = dtype.removesuffix("_ref")
            if "float" not in dtype and layer.kind != "InputLayer" and not layer.custom:
                del layer.config["dtype"]  # once the input's, and now the weights'
        if layer.kind == "Dot" and version < "2.2.5" and np.max(layer.config["axes"]) > 2:
            raise refusal(layer, "multiplies tensors of four or more axes as no later Keras does")
    _spread_dtype(model)
    # tf.keras was "2.2.4-tf" before and after bilinear upsampling changed. Only TensorFlow 1, where
    # it may be either, gives an initializer a dtype.
    starts = [v for x in model.walk() for k, v in x.config.items() if k.endswith("_initializer")]
    is_doubtful = any(isinstance(x, dict) and "dtype" in x["config"] for x in starts)
    for graph in model.graphs() if is_standalone(version) or is_doubtful else []:
        _align_bilinear(graph, is_standalone(version))


def _freeze_downwards(layer: Layer) -> None:
    for child in layer.children:
        if not layer.trainable and child.kind != "InputLayer":
            child.config["trainable"] = False
        _freeze_downwards(child)


def _spread_dtype(model: Layer) -> None:
    """Old layers followed `floatx` without recording it; new ones would cast to float32."""
    dtypes = {array.dtype.name for leaf in model.leaves() for _, array in leaf.arrays}
    if dtypes in ({"float64"}, {"float16"}):
        for layer in model.walk():
            if layer.kind != "InputLayer":
                layer.config.setdefault("dtype", *dtypes)


def _align_bilinear(graph: Graph, is_certain: bool) -> None:
    """Rebuild TensorFlow 1's bilinear upsampling, which sits half a pixel off today's.

    Doubling that way equals repeating each pixel, then averaging it with the next one.
    """
    for call in graph.calls():
        layer = call.layer
        if (
            layer.core.kind != "UpSampling2D"
            or layer.core.config.get("interpolation") != "bilinear"
        ):
            continue
        size = layer.core.config["size"]
        if not is_certain:
            raise refusal(layer, "is bilinear, and the file does not show by which of two rules")
        if layer is not layer.core or any(factor & (factor - 1) for factor in size):
            raise refusal(layer, "interpolates as TensorFlow 1 did, which no later layer does")
        (x,) = call.inputs
        shared = {key: layer.config[key] for key in layer.config.keys() & {"data_format", "dtype"}}
        for step in range(int(math.log2(max(size)))):
            window = [2 if factor > 2**step else 1 for factor in size]
            x = graph.add("UpSampling2D", f"{layer.name}_repeat", [x], size=window, **shared)
            options = {"pool_size": window, "strides": 1, "padding": "same", **shared}
            x = graph.add("AveragePooling2D", f"{layer.name}_blend", [x], **options)
        graph.replace(Tensor(call), x)
        if max(size) > 1 and layer not in graph.layers:
            x.call.layer.name = layer.name
