"""The names of a model's arrays, alike for a file and for a live model of either Keras.

A name is the path of layer names down to a layer, then the array's role: `encoder.dense_1.kernel`.
"""

from collections.abc import Iterator
from typing import Any

from gpupickle.keras import stock
from gpupickle.keras.graph import Layer


def named_arrays(model: Layer) -> dict[str, Any]:
    pairs = list(_pairs(model, "")) if model.graph else list(_own_pairs(model, ""))
    return dict(zip(stock.labels(name for name, _ in pairs), (x for _, x in pairs), strict=True))


def roles_of(leaf: Layer) -> list[str]:
    stored = (stock.role_of(name) for name, _ in leaf.arrays)
    return stock.roles(leaf) or list(stored)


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
