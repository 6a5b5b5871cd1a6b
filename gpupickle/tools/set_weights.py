"""`set_weights`: fill a live model from a checkpoint, one array at a time."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.cast import is_floating, overflows
from gpupickle.arrays.lazy import as_lazy, chunks, is_raw, listing, slabs
from gpupickle.errors import GPUPickleError, WeightsError, warn
from gpupickle.files.open import StorageOptions
from gpupickle.files.progress import Progress, progress_bar
from gpupickle.format.framing import Checksum
from gpupickle.format.strides import numpy_dtype
from gpupickle.objects.find_arrays import CONSTANTS, ArrayFinder, Found, named_arrays
from gpupickle.objects.keys import describe_parts, part_at, under
from gpupickle.registry import rule_for
from gpupickle.tools import matching
from gpupickle.tools.sources import Offered, dtype_name_of, open_offered
from gpupickle.tools.weights import OpenWeights, offered_by

_Step = tuple[str, Found, Any]  # a name, the model's array, and the one to fill it from
_FEW = 8  # more mismatches than this are not listed if nothing at all matches


def set_weights(
    model: Any,
    source: Any,
    *,
    key: str | None = None,
    strict: bool = True,
    progress: bool = False,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> list[str]:
    """Overwrite a live model's weights, in place and on the devices where they are.

    `source` is a mapping such as `weights` or `open_weights` returns, or anything that they take.
    Names match across the ``module.`` and ``_orig_mod.`` of torch's wrappers, and a tied weight
    needs only one of its names. Any mismatch raises an error that lists them all, and changes
    nothing. A module on the meta device gets new tensors on the CPU.

    :param key: the part of a checkpoint to take. By default it is the one that fits the model.
    :param strict: False sets what fits and skips the rest.
    :param progress: show a progress bar on the standard error stream.
    :returns: the names that were skipped.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(source, OpenWeights):
            offered = offered_by(source)
            arrays = offered.arrays if key is None else named_arrays(part_at(offered.arrays, key))
        else:
            offered = stack.enter_context(open_offered(source, key, storage_options, limits))
            arrays = offered.arrays
        origin = source if isinstance(source, dict) else offered.origin
        steps, skipped = _plan(
            model, offered, arrays, origin, may_search=key is None, strict=strict
        )
        was_on_meta = any(_is_on_meta(found) for _, found, _ in steps)
        total = sum(array.nbytes for _, _, array in steps)
        with progress_bar(progress, "Loading", total) as bar:
            _fill(steps, offered, bar)
    if was_on_meta:
        _warn_of_unfilled(model, skipped)
    return skipped


def _plan(
    model: Any,
    offered: Offered,
    arrays: dict[str, Any],
    origin: object,
    *,
    may_search: bool,
    strict: bool,
) -> tuple[deque[_Step], list[str]]:
    """Check everything that can be checked first. Returns what to set, and the names to skip."""
    finder = ArrayFinder(model)
    targets = finder.weights
    keys = matching.likely_keys(arrays, targets) if may_search else []
    if len(keys) == 1 and keys[0]:
        arrays = under(arrays, keys[0])
    if fit := rule_for(type(model)).fit:
        arrays = fit(model, arrays, origin)
    if finder.is_stored_otherwise:
        live = dict(zip(ArrayFinder(model, as_stored=True).arrays, finder.arrays, strict=True))
        arrays = {live.get(name, name): array for name, array in arrays.items()}
    arrays = matching.with_twins(matching.aligned(arrays, targets), targets)
    targets = {
        name: f for name, f in targets.items() if name in arrays or not f.accessor.is_optional
    }
    if len(keys) > 1:
        arrays = {name: array for name, array in arrays.items() if name not in targets}
    problems = dict(_mismatches(targets, arrays, offered))
    extras = matching.extra_names(arrays, targets, {CONSTANTS, *finder.not_weights})
    problems |= dict.fromkeys(extras, "extra")
    steps = deque((name, f, arrays[name]) for name, f in targets.items() if name not in problems)
    if len(keys) > 1:
        reason = f"several parts fit equally well. Choose one with key=: {listing(keys)}"
    elif len(problems) > _FEW and not any(name in arrays for name in targets):
        reason = (
            f"no name matches, such as the model's {listing(list(targets), 3) or 'none'}.\n"
            f"The source has {describe_parts(arrays)}; key= takes one part of it"
        )
    else:
        lines = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
        part = f"at the key {keys[0]!r}," if keys and keys[0] else ""
        reason = part + lines + "\nPass strict=False to set the others." * strict
    if problems and strict:
        raise WeightsError(f"the weights do not fit the model, which is unchanged: {reason}")
    if not steps and not strict:
        warn(f"set_weights has set nothing: {reason}")
    return steps, list(problems)


def _mismatches(
    targets: matching.Targets, arrays: Mapping[str, Any], offered: Offered
) -> Iterator[tuple[str, str]]:
    first_names: dict[int, str] = {}
    for name, found in targets.items():
        if name not in arrays:
            yield name, "missing"
            continue
        _, array, accessor, _, replace = found
        values, twin = arrays[name], first_names.setdefault(id(array), name)
        if not matching.has_shape(found, values.shape):
            shape = tuple(accessor.shape(array))
            yield name, f"has shape {values.shape}, but the model's is {shape}"
        elif values.dtype.kind in "OSUTMm" and values.dtype.kind != _dtype_of(found).kind:
            yield name, f"holds {values.dtype}, not numbers"
        elif refusal := accessor.refusal(array):
            yield name, f"the model's {refusal}"
        elif not (accessor.assign or replace):
            yield name, "the model's is immutable, and so is what holds it"
        else:
            with offered.reading(name):
                if loss := _loss(values, found):
                    yield name, loss
                elif not _are_equal(arrays[twin], values):
                    yield name, f"differs from {twin}, to which the model ties it"


def _dtype_of(found: Found) -> np.dtype[Any]:
    if isinstance(dtype := getattr(found.array, "dtype", None), np.dtype):
        return dtype
    name = dtype_name_of(found.array)
    return numpy_dtype(name) if name else found.accessor.get(found.array).dtype


def _loss(values: Any, found: Found) -> str | None:
    """Say what a cast to the model's dtype would lose, beyond a float's precision."""
    stored, wanted, name = as_lazy(values), _dtype_of(found), dtype_name_of(found.array)
    if stored.is_raw or (name and is_raw(name)):
        is_same = stored.record.layout.dtype in (name, wanted.name)
        return None if is_same else f"holds {stored.record.layout.dtype}, but the model's is {name}"
    is_rounded = "complex" in wanted.name or (is_floating(wanted) and stored.dtype.kind != "c")
    if is_rounded or np.can_cast(stored.dtype, wanted):
        return None
    for _, slab in slabs(values):
        with np.errstate(all="ignore"):
            real = slab.real if slab.dtype.kind == "c" else slab
            kept = real if is_floating(wanted) else real.astype(wanted)
            if not np.array_equal(kept, slab, equal_nan=is_floating(wanted)):
                return f"holds {stored.dtype} values that the model's {wanted} cannot hold"
    return None


def _are_equal(one: Any, other: Any) -> bool:
    if one is other or as_lazy(one).record[:5] == as_lazy(other).record[:5]:
        return True
    if one.dtype.hasobject or other.dtype.hasobject:
        return bool(np.array_equal(one, other))
    sums = Checksum(), Checksum()
    for array, checksum in zip((one, other), sums, strict=True):
        for chunk in chunks(array):
            checksum.update(chunk)
    return sums[0].intdigest() == sums[1].intdigest()


def _fill(steps: deque[_Step], offered: Offered, progress: Progress | None) -> None:
    """Take the steps, and let go of each, so that an array that is replaced is freed."""
    total, done = len(steps), 0
    made: dict[int, Any] = {}  # by the id of each array that has been set: what took its place
    try:
        while steps:
            name, found, source = steps.popleft()
            if id(found.array) not in made:
                made[id(found.array)] = _set(name, found, source, offered)
            if found.replace and not found.accessor.assign:
                found.replace(made[id(found.array)])
            done += 1
            if progress:
                progress(source.nbytes)
    except Exception as error:
        state = f"is now partly set ({done:,} of {total:,} weights): do not use it"
        if isinstance(error, GPUPickleError):
            error.args = (f"{error}. The model {state if done else 'is unchanged'}",)
        elif done:  # the system's error, or the model's library's, stays as it is
            warn(f"set_weights failed, and the model {state}")
        raise


def _set(name: str, found: Found, source: Any, offered: Offered) -> Any:
    with offered.reading(name):
        values = np.asarray(source)
    dtype = _dtype_of(found)
    if values.dtype.kind == "c" and "complex" not in dtype.name:
        values = values.real
    if overflows(values, dtype):
        warn(f"some values of {name} are too large for the model's {dtype}, and are lost")
    write: Any = found.accessor.assign or found.accessor.remake
    return write(found.array, values)


def _is_on_meta(found: Found) -> bool:
    return getattr(found.array, "is_meta", False) is True


def _warn_of_unfilled(model: Any, skipped: list[str]) -> None:
    arrays = ArrayFinder(model).arrays
    if names := [name for name, f in arrays.items() if _is_on_meta(f) and name not in skipped]:
        warn(
            f"no checkpoint holds {listing(names)}, which the model still has on the meta device: "
            "make those again before you use it"
        )
