"""`weights` and `set_weights`: the parameters-only way to save and restore a model."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpupickle.errors import WeightsError
from gpupickle.files.open import StorageOptions, is_path, open_source
from gpupickle.format.strides import Array
from gpupickle.loading.contents import Contents
from gpupickle.objects.find_arrays import ArrayFinder, Found
from gpupickle.objects.unwrap import WRAPPER_NAMES
from gpupickle.registry import rule_for


def weights(
    source: Any,
    *,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> dict[str, Array]:
    """The arrays in a file, or a copy of a live object's weights, as NumPy arrays by name.

    A torch module's names are its ``state_dict`` keys. From a file (a path, a URL or a binary
    file) come all of its arrays, and nothing that it names is imported or called.
    """
    if not _is_file(source):
        return {name: _get(found) for name, found in ArrayFinder(source).weights.items()}
    with open_source(source, storage_options) as opened:
        return Contents(opened, limits=limits).read_arrays()


def set_weights(
    model: Any,
    source: Any,
    *,
    strict: bool = True,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> list[str]:
    """Overwrite a live model's weights, in place and on the devices where they are.

    `source` is a mapping such as `weights` returns, or anything that `weights` takes. Names
    match across the ``module.`` and ``_orig_mod.`` of torch's wrappers. Any mismatch raises
    an error that lists them all, and changes nothing; with ``strict=False`` the rest is set.

    :returns: the names that were skipped.
    """
    finder = ArrayFinder(model)
    targets = finder.weights
    offered = weights(source, storage_options=storage_options, limits=limits)
    if fit := rule_for(type(model)).fit:
        offered = fit(model, offered, source if isinstance(source, Mapping) else offered)
    offered = _align(offered, targets)
    problems = dict(_mismatches(targets, offered, finder.not_weights))
    if problems and strict:
        lines = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
        raise WeightsError(
            f"the weights do not fit the model, which is unchanged:{lines}\n"
            "Pass strict=False to set the others."
        )
    chosen = [(found, offered[name]) for name, found in targets.items() if name not in problems]
    remade = {  # first, since this may run out of memory
        id(found.array): found.accessor.remake(found.array, values)
        for found, values in chosen
        if found.accessor.remake
    }
    for found, values in chosen:
        if found.accessor.assign:
            found.accessor.assign(found.array, values)
        elif found.replace:
            found.replace(remade[id(found.array)])
    return list(problems)


def _is_file(source: Any) -> bool:
    return is_path(source) or all(hasattr(type(source), name) for name in ("read", "close"))


def _get(found: Found) -> Array:
    try:
        return found.accessor.get(found.array)
    except ValueError as error:
        raise WeightsError(f"cannot read {found.name}: {error}") from error


def _align(offered: dict[str, Array], targets: Mapping[str, Found]) -> dict[str, Array]:
    """Give the model's names to those that differ from them only by a wrapper's prefix."""

    def unique(names: list[str]) -> dict[tuple[str, ...], str]:
        bare: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            key = tuple(step for step in name.split(".") if step not in WRAPPER_NAMES)
            bare.setdefault(key, []).append(name)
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


def _mismatches(
    targets: Mapping[str, Found], offered: Mapping[str, Array], not_weights: set[str]
) -> Iterator[tuple[str, str]]:
    first_names: dict[int, str] = {}
    for name, (_, array, accessor, _, replace) in targets.items():
        if name not in offered:
            yield name, "missing"
            continue
        values, shape = offered[name], tuple(accessor.shape(array))
        twin = first_names.setdefault(id(array), name)
        if values.shape != shape:
            yield name, f"has shape {values.shape}, but the model's is {shape}"
        elif values.dtype.kind in "OSUMm" and values.dtype.kind != getattr(array.dtype, "kind", ""):
            yield name, f"holds {values.dtype}, not numbers"
        elif refusal := accessor.refusal(array):
            yield name, f"the model's {refusal}"
        elif not (accessor.assign or replace):
            yield name, "the model's is immutable, and so is what holds it"
        elif twin != name and offered[twin].tobytes() != values.tobytes():
            yield name, f"differs from {twin}, to which the model ties it"
    for name in offered:
        steps = name.split(".")
        # A file also has what is no weight, such as the state of an optimizer.
        is_other = any(".".join(steps[: count + 1]) in not_weights for count in range(len(steps)))
        if name not in targets and not is_other:
            yield name, "extra"
