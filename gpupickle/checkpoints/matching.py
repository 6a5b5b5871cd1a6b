"""Match the names in a checkpoint to those of a model."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gpupickle.objects.arrays import ANY_SHAPE, Found
from gpupickle.objects.unwrap import WRAPPER_NAMES

Targets = Mapping[str, Found]
_DEEPEST_KEY = 16


def likely_keys(offered: Mapping[str, Any], targets: Targets) -> list[str]:
    """The keys of the parts that fit a model best, among those that fit more than half of it.

    A checkpoint that has one of the model's names as it is needs no key.
    """
    if any(name in offered for name in targets):
        return [""]
    by_name = {_bare(name): found for name, found in targets.items()}
    fitting: defaultdict[str, dict[str, int]] = defaultdict(dict)  # by key: a name's array, by id
    for name, array in offered.items():
        steps = name.split(".", _DEEPEST_KEY)
        for count in range(len(steps)):
            found = by_name.get(_bare(".".join(steps[count:])))
            if found and has_shape(found, array.shape):
                fitting[".".join(steps[:count])][name] = id(found.array)
    # Keys that differ only by a wrapper's name have the same arrays. The longest stands for them.
    keys = {frozenset(fitting[key]): key for key in sorted(fitting, key=len)}.values()
    counts = {key: len({*fitting[key].values()}) for key in keys}
    most = max(counts.values(), default=0)
    is_enough = 2 * most > len({id(found.array) for found in targets.values()})
    return [key for key in fitting if counts.get(key) == most and is_enough]


def has_shape(found: Found, shape: tuple[int, ...]) -> bool:
    return tuple(found.accessor.shape(found.array)) in (shape, ANY_SHAPE)


def _bare(name: str) -> tuple[str, ...]:
    return tuple(step for step in name.split(".") if step not in WRAPPER_NAMES)


def aligned(offered: dict[str, Any], targets: Targets) -> dict[str, Any]:
    """Give the model's names to those that differ from them only by a wrapper's prefix."""

    def unique(names: list[str]) -> dict[tuple[str, ...], str]:
        bare: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            bare.setdefault(_bare(name), []).append(name)
        return {key: names[0] for key, names in bare.items() if len(names) == 1}

    # A whole wrapper comes first: it may turn one of the model's names into another of them.
    for prefix in (f"{name}." for name in WRAPPER_NAMES):
        if targets.keys() <= offered.keys():
            return offered
        if all(prefix + name in offered for name in targets):
            return {name.removeprefix(prefix): values for name, values in offered.items()}
        if all(name.startswith(prefix) and name[len(prefix) :] in offered for name in targets):
            return {prefix + name: values for name, values in offered.items()}
    wanted = unique([name for name in targets if name not in offered])
    spare = unique([name for name in offered if name not in targets])
    renames = {name: wanted[key] for key, name in spare.items() if key in wanted}
    return {renames.get(name, name): values for name, values in offered.items()}


def with_twins(offered: dict[str, Any], targets: Targets) -> dict[str, Any]:
    """Offer a tied weight under each of its names, if the checkpoint has it under any."""
    by_id = {id(found.array): offered[name] for name, found in targets.items() if name in offered}
    twins = {name: by_id[id(f.array)] for name, f in targets.items() if id(f.array) in by_id}
    return {**twins, **offered}


def extra_names(
    offered: Collection[str], targets: Targets, not_weights: Collection[str]
) -> Iterator[str]:
    """The names that the model lacks, apart from what is no weight, such as optimizer state."""
    for name in offered:
        if name not in targets:
            ends = [at for at, letter in enumerate(f"{name}.") if letter == "."]
            if not any(name[:end] in not_weights for end in ends):
                yield name
