"""The layers that came with the old Keras, the arrays that each holds, and their names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

from gpupickle.keras.graph import WRAPPERS, Layer

RECURRENT = re.compile(r"(SimpleRNN|GRU|LSTM)(Cell)?|CuDNN(GRU|LSTM)|ConvLSTM2D")
GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}

_ROLES = {
    r"Dense|Conv[123]D|Conv[23]DTranspose|DepthwiseConv2D|LocallyConnected[12]D": "kernel bias",
    r"SeparableConv[12]D": "depthwise_kernel pointwise_kernel bias",
    RECURRENT.pattern: "kernel recurrent_kernel bias",
    r"BatchNormalization": "gamma beta moving_mean moving_variance",
    r"LayerNormalization": "gamma beta",
    r"Embedding": "embeddings",
    r"PReLU": "alpha",
    r"(Additive)?Attention": "scale",
    r"(Global)?(Max|Average)Pooling[123]D|(ZeroPadding|Cropping|UpSampling)[123]D": "",
    r"(Gaussian|Alpha)?Dropout|SpatialDropout[123]D|GaussianNoise|ActivityRegularization": "",
    r"Activation|(Leaky|Thresholded)?ReLU|ELU|Softmax|Rescaling": "",
    r"Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot": "",
    r"InputLayer|Flatten|Reshape|Permute|RepeatVector|Masking|Lambda": "",
    r"TensorFlowOpLayer|AddLoss|AddMetric": "",
}
_SWITCHES = {"bias": "use_bias", "gamma": "scale", "beta": "center", "scale": "use_scale"}
# People wrote layers of these names before Keras did. Only the stock ones have these options.
_MARKS = {"Attention": "use_scale", "AdditiveAttention": "use_scale", "LayerNormalization": "axis"}

STATISTICS = {"moving_mean", "moving_variance"}


def is_stock(layer: Layer) -> bool:
    if layer.graph or layer.kind in WRAPPERS:
        return True
    mark = _MARKS.get(layer.kind)
    is_known = any(re.fullmatch(pattern, layer.kind) for pattern in _ROLES)
    return is_known and (mark is None or mark in layer.config)


def holders(leaf: Layer) -> list[Layer]:
    """The layers inside any wrappers, in the order of their arrays."""
    inner = leaf.children
    if leaf.kind == "Bidirectional" and len(inner) == 1:
        inner = inner * 2
    return [holder for layer in inner for holder in holders(layer)] if inner else [leaf]


def roles(leaf: Layer) -> list[str] | None:
    """What each array of a leaf is for, or None if the user's own code decides."""
    found = []
    for layer in holders(leaf):
        if layer.custom:
            return None
        listed = next((v for k, v in _ROLES.items() if re.fullmatch(k, layer.kind)), "")
        found += [
            role for role in listed.split() if layer.config.get(_SWITCHES.get(role, ""), True)
        ]
    return found


def shares(leaf: Layer) -> list[tuple[Layer, range]]:
    """Each stock layer in a leaf, with the positions of its arrays among the leaf's."""
    found, start = [], 0
    for layer in holders(leaf) if roles(leaf) is not None else []:
        stop = start + len(roles(layer) or [])
        found.append((layer, range(start, stop)))
        start = stop
    return found


def gates(layer: Layer) -> int:
    return next((count for kind, count in GATES.items() if kind in layer.kind), 1)


def fits(leaf: Layer, arrays: list[NDArray[Any]]) -> bool:
    """Whether a leaf could own these arrays, as far as its config alone tells."""
    expected = roles(leaf)
    if expected is None or len(expected) != len(arrays):
        return expected is None
    return all(_is_shaped(layer, arrays[span[0]].shape) for layer, span in shares(leaf) if span)


def _is_shaped(layer: Layer, shape: tuple[int, ...]) -> bool:
    config = layer.config
    if "units" in config:
        return shape[1:] == (config["units"] * gates(layer),)
    if layer.kind == "Embedding":
        return shape == (config["input_dim"], config["output_dim"])
    if re.fullmatch(r"Conv[123]D", layer.kind):  # Keras 1 may order the axes otherwise
        return not Counter([config["filters"], *config["kernel_size"]]) - Counter(shape)
    if "Conv" in layer.kind:
        return len(shape) > 2
    return layer.kind != "BatchNormalization" or len(shape) == 1


def role_of(variable_name: str) -> str:
    """`kernel` for `dense_1/kernel:0`."""
    return variable_name.rpartition("/")[2].partition(":")[0]


def labels(names: Iterable[str]) -> list[str]:
    """Tell equal names apart: `kernel`, `kernel_1`."""
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        found.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


# Names, alike for a file and for a live model of either Keras. One is the path of layer names down
# to a layer, then the array's role: `encoder.dense_1.kernel`.


def named_arrays(model: Layer) -> dict[str, Any]:
    pairs = list(_pairs(model, "")) if model.graph else list(_own_pairs(model, ""))
    return dict(zip(labels(name for name, _ in pairs), (x for _, x in pairs), strict=True))


def roles_of(leaf: Layer) -> list[str]:
    stored = (role_of(name) for name, _ in leaf.arrays)
    return roles(leaf) or list(stored)


def _pairs(model: Layer, prefix: str) -> Iterator[tuple[str, Any]]:
    for layer in model.core.children:
        path = prefix + layer.name.replace("/", "_") + "." * bool(layer.name)
        yield from _pairs(layer, path) if layer.core.graph else _own_pairs(layer, path)


def _own_pairs(leaf: Layer, prefix: str) -> Iterator[tuple[str, Any]]:
    names = roles_of(leaf)
    if leaf.core.kind == "Bidirectional":
        names = [
            f"{'backward' if 2 * i >= len(names) else 'forward'}.{x}" for i, x in enumerate(names)
        ]
    for name, (_, array) in zip(names, leaf.arrays, strict=False):
        yield prefix + name, array
