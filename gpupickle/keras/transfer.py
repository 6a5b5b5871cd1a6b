"""Fit named weights to a live model: what `set_weights` does for Keras beyond matching names."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from gpupickle.errors import LoadError, WeightsError
from gpupickle.keras import keras3, live, recovery, stock
from gpupickle.keras.archive import Archive
from gpupickle.keras.graph import Layer
from gpupickle.keras.names import named_arrays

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
    target = live.describe(model)
    variables = named_arrays(target)
    found = renumbered(offered, variables)
    if not isinstance(origin, FileWeights):
        return found
    if origin.is_guessed and origin.is_untouched and target.graph:
        filled = live.describe(model)
        for leaf in filled.leaves():
            leaf.arrays = []
        with contextlib.suppress(LoadError):  # then the names will show what does not fit
            recovery.fill(filled, origin.archive)
            arrays = {id(x): array for x, array in live.pair_up(target, filled)}
            found = {name: arrays[id(variable)] for name, variable in variables.items()}
    stored = {id(x): leaf for leaf in origin.model.leaves() for _, x in leaf.arrays}
    names = {id(variable): name for name, variable in variables.items()}
    steps = (live.keras_of(type(model)) == 3) - (origin.archive.release >= (3,))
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
