"""The weights of a live model of either Keras, as the same tree of layers that a file gives."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupickle.errors import LoadError, WeightsError
from gpupickle.keras import keras3, recovery, stock
from gpupickle.keras.archive import Archive
from gpupickle.keras.graph import Graph, Layer
from gpupickle.keras.stock import named_arrays

_LIBRARIES = ("keras", "tf_keras")
_INNER = {
    "TimeDistributed": ("layer",),
    "Bidirectional": ("forward_layer", "backward_layer"),
    "RNN": ("cell",),
}
_INNER_KEYS = ("layer", "backward_layer")


def is_stock(code: Any) -> bool:
    """Whether a class or function is part of Keras."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in _LIBRARIES


def is_stock_entry(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("module")).partition(".")[0] in _LIBRARIES


def package_of(cls: type) -> str:
    return next(base.__module__.partition(".")[0] for base in cls.__mro__ if is_stock(base))


def keras_of(cls: type) -> int:
    """The major version of the Keras that a layer's class derives from."""
    return 3 if any(is_stock(x) and x.__name__ == "Operation" for x in cls.__mro__) else 2


def values_of(variable: Any) -> NDArray[Any]:
    """A copy on the host. Of a mirrored variable that is one replica's, or their aggregate."""
    return np.array(variable.numpy())


def assign(variable: Any, array: NDArray[Any]) -> None:
    dtype = getattr(variable.dtype, "as_numpy_dtype", None)
    variable.assign(array if dtype is None else np.asarray(array, dtype))


def describe(live: Any) -> Layer:
    """In place of arrays, the tree holds the live variables."""
    layer = _outline(live)
    if not layer.core.graph:
        layer.arrays = [(variable.name, variable) for variable in _variables(live)]
        if len(stock.roles(layer) or []) != len(layer.arrays):  # quantized, say, or not built
            layer.custom, layer.inner = True, {}
    return layer


def _outline(live: Any) -> Layer:
    kind = type(live).__name__
    layer = Layer(kind, live.name, {"trainable": live.trainable})
    if any(base.__name__ == "Model" and is_stock(base) for base in type(live).__mro__):
        layer.graph = Graph([describe(child) for child in live.layers], [], [])
        held = {id(variable) for child in live.layers for variable in child.weights}
        own = [(x.name, x) for x in live.weights if id(x) not in held]
        layer.children.extend([Layer(kind, "", {}, arrays=own, custom=True)] if own else [])
    elif not is_stock(type(live)):
        layer.custom = True
    elif kind in _INNER:
        inner = (_outline(getattr(live, name)) for name in _INNER[kind])
        layer.inner = dict(zip(_INNER_KEYS, inner, strict=False))
    elif kind == "StackedRNNCells":
        layer.inner = {str(index): _outline(cell) for index, cell in enumerate(live.cells)}
    elif live.weights:
        layer.config |= live.get_config()
        layer.custom = not stock.is_stock(layer)
    return layer


def _variables(live: Any) -> list[Any]:
    """A layer's weights in an order that freezing a part of it does not change."""
    if keras_of(type(live)) == 3:
        return list(live.weights)
    parts = live._flatten_layers()
    ordered = [
        x for part in parts for x in (*part._trainable_weights, *part._non_trainable_weights)
    ]
    weights = {id(x): x for x in live.weights}
    return list(({id(x): x for x in ordered if id(x) in weights} | weights).values())


def pair_up(target: Layer, source: Layer) -> list[tuple[Any, Any]]:
    """Pair the variables of a live model with the arrays of a model of the same layers."""
    if target.core.graph and source.core.graph:
        stored = {layer.name: layer for layer in source.core.children}
        empty = Layer("Layer", "", {})
        pairs = (pair_up(x, stored.get(x.name, empty)) for x in target.core.children)
        return [pair for found in pairs for pair in found]
    variables: list[tuple[str, Any]] = [pair for leaf in target.leaves() for pair in leaf.arrays]
    arrays = [pair for leaf in source.leaves() for pair in leaf.arrays]
    by_role = {stock.role_of(name): (name, array) for name, array in arrays}
    if sorted(stock.role_of(name) for name, _ in variables) == sorted(by_role) and len(
        by_role
    ) == len(arrays):
        arrays = [by_role[stock.role_of(name)] for name, _ in variables]
    elif stock.roles(source) is None and source.trainable:  # a file has trainable arrays first
        variables.sort(key=lambda pair: not pair[1].trainable)
    wanted, found = ([tuple(x.shape) for _, x in pairs] for pairs in (variables, arrays))
    if wanted != found:
        raise LoadError(
            f"the layer {target.name!r} has weights of shapes {wanted}, but the file has {found}."
        )
    return [(variable, array) for (_, variable), (_, array) in zip(variables, arrays, strict=True)]


# What `set_weights` does for Keras beyond matching names

Weights = dict[str, NDArray[Any]]


class FileWeights(Weights):
    """Weights as a Keras file has them, which remember the Keras and the layers they were for."""

    def __init__(self, model: Layer, archive: Archive, is_guessed: bool) -> None:
        super().__init__(named_arrays(model))
        self.model, self.archive = model, archive
        self.is_guessed = is_guessed  # whether the names come from variables, for want of a config

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    @property
    def is_untouched(self) -> bool:
        original = named_arrays(self.model)
        return self.keys() == original.keys() and all(self[x] is original[x] for x in self)


def fit(model: Any, offered: Mapping[str, NDArray[Any]], origin: object) -> Weights:
    """Return `offered` under the model's names. `origin` is the mapping that it was taken from."""
    target = describe(model)
    variables = named_arrays(target)
    found = renumbered(offered, variables)
    if not isinstance(origin, FileWeights):
        return found
    if origin.is_guessed and origin.is_untouched and target.graph:
        filled = describe(model)
        for leaf in filled.leaves():
            leaf.arrays = []
        with contextlib.suppress(LoadError):  # then the names will show what does not fit
            recovery.fill(filled, origin.archive)
            arrays = {id(x): array for x, array in pair_up(target, filled)}
            found = {name: arrays[id(variable)] for name, variable in variables.items()}
    stored = {id(x): leaf for leaf in origin.model.leaves() for _, x in leaf.arrays}
    names = {id(variable): name for name, variable in variables.items()}
    steps = (keras_of(type(model)) == 3) - (origin.archive.release >= (3,))
    for leaf in target.leaves():
        keys = [names[id(variable)] for _, variable in leaf.arrays]
        if keys and all(key in found and found[key].shape == variables[key].shape for key in keys):
            _compare_gates(leaf, stored.get(id(found[keys[0]])))
            leaf.arrays = [(key, found[key]) for key in keys]
            keras3.steepen_arrays(leaf, steps)
            found.update(leaf.arrays)
    return found


def _compare_gates(leaf: Layer, stored: Layer | None) -> None:
    """The default changed in Keras 2.3, so the same line of code now makes another layer."""
    now, then = (
        stock.holders(x)[0].config.get("recurrent_activation") for x in (leaf, stored or leaf)
    )
    if isinstance(now, str) and isinstance(then, str) and now != then:
        raise WeightsError(
            f"the layer {leaf.name!r} has recurrent_activation={now!r}, but its weights were "
            f"trained with {then!r}: build it with that. The model is unchanged"
        )


def renumbered(offered: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """Match `dense_2, dense_3` to `dense, dense_1`, if the numbers are all that differs.

    Keras numbers unnamed layers through a whole program, so no two builds of a model agree.
    """
    theirs, ours = _ranked(offered), _ranked(wanted)
    if theirs.keys() != ours.keys():
        return dict(offered)
    return {ours[key]: offered[name] for key, name in theirs.items()}


def _ranked(names: Iterable[str]) -> dict[tuple[Any, ...], str]:
    """Key each name by its steps, with a step's number replaced by its rank among its siblings."""
    paths = {name: [_split(step) for step in name.split(".")] for name in names}
    siblings: dict[tuple[Any, ...], set[int]] = {}
    for path in paths.values():
        for depth, (stem, number) in enumerate(path):
            siblings.setdefault((*path[:depth], stem), set()).add(number)
    return {
        tuple(
            (stem, sorted(siblings[(*path[:depth], stem)]).index(number))
            for depth, (stem, number) in enumerate(path)
        ): name
        for name, path in paths.items()
    }


def _split(step: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(.*)_([1-9]\d*)", step)
    return (parts[1], int(parts[2])) if parts else (step, 0)
