"""The code in a file: find what only the user can supply, and put names in place of bytecode."""

import base64
import binascii
import io
import json
import keyword
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from gpupickle.keras import stock
from gpupickle.keras.graph import Call, Graph, Layer, refusal

_STOCK_FUNCTIONS = re.compile(
    "linear|relu|elu|selu|softmax|softplus|softsign|tanh|sigmoid|hard_sigmoid|exponential|swish"
)
_STOCK_CLASSES = re.compile(
    "Zeros|Ones|Constant|Identity|Orthogonal|VarianceScaling|(Random|Truncated|Glorot|He|Lecun)"
    "(Normal|Uniform)|L1|L2|L1L2|MaxNorm|MinMaxNorm|NonNeg|UnitNorm|RadialConstraint"
)
_BYTECODE = re.compile(r'_type": "lambda"|"class_name": "__lambda__"')


@dataclass
class CustomObject:
    """One entry of `custom_objects`."""

    what: str
    layers: list[str] = field(default_factory=list)


def find_needs(model: Layer, keras: int, supplied: Container[str] = ()) -> dict[str, CustomObject]:
    """List the user's code, and leave each Lambda with the name to find its function under."""
    needs: dict[str, CustomObject] = {}

    def need(name: str, what: str, layer: Layer) -> None:
        needs.setdefault(name, CustomObject(what)).layers.append(layer.name)

    lambdas = [layer for layer in model.walk() if layer.kind == "Lambda"]
    for layer, name in zip(lambdas, _function_names(lambdas, supplied), strict=True):
        _name_function(layer, name)
        need(name, "the function", layer)
    for layer in model.walk():
        if layer.custom:
            need(layer.kind, "the class", layer)
        # A stock layer's weights are scaled for the new slope. The user's own code may do anything.
        for key, value in layer.config.items() if layer.custom and keras == 3 else []:
            if isinstance(value, str) and value == "hard_sigmoid":
                layer.config[key] = function_entry("old_hard_sigmoid")
                need("old_hard_sigmoid", "the activation clip(0.2 * x + 0.5, 0, 1)", layer)
        for key, value in list(layer.config.items()) if not layer.custom else []:
            if key.endswith("activation") and isinstance(value, dict):
                need(value["class_name"], "the activation", layer)
            elif key.endswith("activation") and not is_stock_function(value):
                need(value, "the activation", layer)
            elif key.endswith(("_regularizer", "_constraint")) and not _is_stock_object(value):
                need(value if isinstance(value, str) else value["class_name"], f"the {key}", layer)
            elif key.endswith("_initializer") and not _is_stock_object(value):
                del layer.config[key]  # the stored arrays replace whatever it gave
        refuse_bytecode(layer, layer.config)
    return needs


def function_entry(name: str) -> dict[str, Any]:
    """How Keras 3 spells a function that it is to find among the custom objects."""
    return {"class_name": "function", "config": name, "module": None, "registered_name": name}


def refuse_bytecode(layer: Layer, config: Any) -> None:
    if _BYTECODE.search(json.dumps(config)):
        raise refusal(layer, "has bytecode inside its config, which is never loaded")


def is_stock_function(name: str | None) -> bool:
    return name is None or bool(_STOCK_FUNCTIONS.fullmatch(name))


def _is_stock_object(value: Any) -> bool:
    return not value or (
        isinstance(value, dict) and bool(_STOCK_CLASSES.fullmatch(value["class_name"]))
    )


def _function_names(lambdas: list[Layer], supplied: Container[str]) -> list[str]:
    """Name each distinct function: as it calls itself if that is clear, else after its first layer.

    What the user supplies under a layer's name comes first.
    """
    users: dict[str, list[Layer]] = {}
    for layer in lambdas:
        users.setdefault(json.dumps(layer.config["function"]), []).append(layer)
    own = [_own_name(first) for first, *_ in users.values()]
    wishes = (
        name if name and own.count(name) == 1 else first.name
        for name, (first, *_) in zip(own, users.values(), strict=True)
    )
    # Layers in different nested models can share a name without sharing their code.
    names = dict(zip(users, stock.labels(wishes), strict=True))
    counts = Counter(layer.name for layer in lambdas)
    return [
        x.name
        if x.name in supplied and counts[x.name] == 1
        else names[json.dumps(x.config["function"])]
        for x in lambdas
    ]


def _own_name(layer: Layer) -> str | None:
    function = layer.config["function"]
    if layer.config.get("function_type") == "function":
        return str(function)
    code = outline(function)
    return (
        code.name
        if code and code.name.isidentifier() and not is_stock_function(code.name)
        else None
    )


def _name_function(layer: Layer, name: str) -> None:
    old = layer.config
    if old.get("mask") is not None:
        raise refusal(layer, "has a mask function, which cannot be recovered")
    layer.config = {key: old[key] for key in old.keys() & {"trainable", "dtype", "arguments"}}
    layer.config["function"] = name
    # A shape that a function computed is left for Keras to infer.
    if old.get("output_shape_type") == "raw" and isinstance(old.get("output_shape"), list):
        layer.config["output_shape"] = old["output_shape"]


def describe(needs: dict[str, CustomObject]) -> str:
    """Say what each name is, then give the argument to write."""
    lines = [
        f"  {name!r}: {need.what} of {', '.join(map(repr, dict.fromkeys(need.layers[:4])))}"
        for name, need in needs.items()
    ]
    entries = ", ".join(f"{json.dumps(name)}: {_identifier(name)}" for name in needs)
    return "\n".join([*lines, f"Define them and pass\n  custom_objects={{{entries}}}"])


def _identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name)
    return name + "_" * keyword.iskeyword(name)


# The code that the networks of `keras.applications` carry, for which there are stock layers

# The instructions of `lambda inputs, scale: inputs[0] + inputs[1] * scale`, which joins each block
# of InceptionResNetV2: up to Python 3.5, and from 3.6 to 3.10.
_SCALED_SUM = {
    bytes.fromhex("7c0000 640100 19 7c0000 640200 19 7c0100 14 17 53"),
    bytes.fromhex("7c00 6401 1900 7c00 6402 1900 7c01 1400 1700 5300"),
}


def replace_known(model: Layer, supplied: Container[str]) -> None:
    """What the user supplies is left to the user."""
    for layer in model.walk() if "relu6" not in supplied else []:
        if layer.kind == "Activation" and layer.config["activation"] == "relu6":  # of MobileNet
            del layer.config["activation"]
            layer.kind, layer.config["max_value"] = "ReLU", 6.0
    for graph in model.graphs():
        sums = [x for x in graph.calls() if x.layer.name not in supplied and _is_scaled_sum(x)]
        for call in sums:
            _scale_second_input(graph, call)
        for call in sums:
            kept = call.layer.config.keys() & {"trainable", "dtype"}
            call.layer.kind, call.layer.config = (
                "Add",
                {key: call.layer.config[key] for key in kept},
            )


def _is_scaled_sum(call: Call) -> bool:
    config = call.layer.config
    code = outline(config["function"]) if call.layer.kind == "Lambda" else None
    if code is None or code.instructions not in _SCALED_SUM or code.integers != [0, 1]:
        return False
    arguments = list((config.get("arguments") or {}).values())
    return len(call.inputs) == 2 and [type(argument) for argument in arguments] == [float]


def _scale_second_input(graph: Graph, call: Call) -> None:
    layer = call.layer
    (scale,) = layer.config["arguments"].values()
    options = {"scale": scale, "offset": 0.0, "dtype": layer.config.get("dtype")}
    call.inputs[1] = graph.add("Rescaling", f"{layer.name}_scale", call.inputs[1:], **options)


# The names and constants of a marshalled function, read as data. No code object is ever made.

_FIXED = {"N": 0, "T": 0, "F": 0, ".": 0, "S": 0, "I": 8, "g": 8, "y": 16}  # type code: bytes
_KEPT = 0x80  # marks a value that a later "r" may refer to


@dataclass
class Outline:
    name: str
    names: set[str]  # globals and attributes
    integers: list[int]
    instructions: bytes


def outline(function: Any) -> Outline | None:
    """Describe a function as Keras stored it, or return None if it cannot be read."""
    text = function[0] if isinstance(function, list) and function else function
    if not isinstance(text, str):
        return None
    try:
        found = _Reader(_decode(text)).value()
    except (ValueError, IndexError, TypeError, RecursionError):
        return None
    return found if isinstance(found, Outline) else None


def _decode(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").encode(), validate=True)
    except binascii.Error:  # before Keras 2.1
        return text.encode("raw_unicode_escape")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.stream = io.BytesIO(data)
        self.kept: list[Any] = []
        self.interned: list[Any] = []  # Python 2 refers back to these alone

    def take(self, size: int) -> bytes:
        data = self.stream.read(size)
        if len(data) != size:
            raise ValueError("truncated")
        return data

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size), "little", signed=size == 4)

    def value(self) -> Any:
        code = self.number(1)
        if not code & _KEPT:
            return self.body(chr(code))
        slot = len(self.kept)
        self.kept.append(None)
        self.kept[slot] = self.body(chr(code - _KEPT))
        return self.kept[slot]

    def body(self, code: str) -> Any:
        if code in _FIXED:
            self.take(_FIXED[code])
            return None
        if code == "i":
            return self.number()
        if code in "stuaAzZ":
            text = self.take(self.number(1 if code in "zZ" else 4)).decode("latin1")
            self.interned += [text] if code == "t" else []
            return text
        if code in "()>":
            return [self.value() for _ in range(self.number(1 if code == ")" else 4))]
        if code in "rR":
            return (self.kept if code == "r" else self.interned)[self.number()]
        if code == "c":
            return self.function()
        raise ValueError(f"unknown type code {code!r}")

    def function(self) -> Outline:
        # Python versions differ in how many counts and lists they store, but not in their order.
        self.take(16)
        while chr(self.take(4)[0] & ~_KEPT) != "s":
            pass
        self.stream.seek(-4, io.SEEK_CUR)
        instructions, constants, names, _, *rest = (self.value() for _ in range(8))
        self.take(4)
        self.value()
        return Outline(
            name=str(rest[-1]).rpartition(".")[2],
            names=set(names),
            integers=[constant for constant in constants if isinstance(constant, int)],
            instructions=str(instructions).encode("latin1"),
        )
