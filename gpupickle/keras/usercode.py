"""Find what only the user can supply, and replace all stored bytecode with names."""

import json
import keyword
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from gpupickle.keras import stock
from gpupickle.keras.bytecode import outline
from gpupickle.keras.graph import Layer, refusal

_STOCK_FUNCTIONS = re.compile(
    "linear|relu|elu|selu|softmax|softplus|softsign|tanh|sigmoid|hard_sigmoid|exponential|swish"
)
_STOCK_CLASSES = re.compile(
    "Zeros|Ones|Constant|Identity|Orthogonal|VarianceScaling|(Random|Truncated|Glorot|He|Lecun)"
    "(Normal|Uniform)|L1|L2|L1L2|MaxNorm|MinMaxNorm|NonNeg|UnitNorm|RadialConstraint"
)
_BYTECODE = re.compile(r'_type": "lambda"|"class_name": "__lambda__"')


@dataclass
class Need:
    """One entry of `custom_objects`."""

    what: str
    layers: list[str] = field(default_factory=list)


def find_needs(model: Layer, keras: int, supplied: Container[str] = ()) -> dict[str, Need]:
    """List the user's code, and leave each Lambda with the name to find its function under."""
    needs: dict[str, Need] = {}

    def need(name: str, what: str, layer: Layer) -> None:
        needs.setdefault(name, Need(what)).layers.append(layer.name)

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


def describe(needs: dict[str, Need]) -> str:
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
