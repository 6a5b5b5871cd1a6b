"""`set_weights`: fill a live model from a checkpoint, one array at a time."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.cast import is_floating, overflows
from gpupickle.arrays.lazy import as_lazy, chunks, is_raw, slabs
from gpupickle.checkpoints import matching
from gpupickle.checkpoints.weights import OpenWeights, behind, checkpoint_of, dtype_name_of
from gpupickle.errors import GPUPickleError, WeightsError, listing, warn
from gpupickle.files.open import StorageOptions
from gpupickle.format.framing import Checksum
from gpupickle.format.strides import numpy_dtype
from gpupickle.format.workers import Progress, progress_bar
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.objects.arrays import (
    CONSTANTS,
    ArrayFinder,
    Found,
    describe_parts,
    named_arrays,
    part_at,
    under,
)
from gpupickle.registry import rule_for

_Step = tuple[str, Found, Any]  # a name, the model's array, and the one to fill it from
_FEW = 8  # more mismatches than this are not listed if nothing at all matches
_UNSAVED = (
    "is on the meta device, and is no weight that a checkpoint holds: give it its values first, "
    "or build only the parameters there, as accelerate.init_empty_weights() does"
)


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
    needs only one of its names. Any mismatch raises an error that lists them all. That, or damage
    to the file, changes nothing. A module on the meta device gets new tensors on the CPU.

    :param key: the part of a checkpoint to take. By default it is the one that fits the model.
    :param strict: False sets what fits and skips the rest.
    :param progress: show a progress bar on the standard error stream.
    :returns: the names that were skipped.
    """
    finder = ArrayFinder(model)
    unsaved = _unsaved(finder)
    with contextlib.ExitStack() as stack:
        if isinstance(source, OpenWeights):
            checkpoint, arrays = behind(source)
            arrays = arrays if key is None else named_arrays(part_at(arrays, key))
        else:
            also = {name.rpartition(".")[2] for name in unsaved}
            checkpoint = stack.enter_context(
                checkpoint_of(source, key, storage_options, limits, also)
            )
            arrays = checkpoint.arrays()
        origin = source if isinstance(source, dict) else checkpoint.origin
        steps, skipped = _plan(
            model, finder, checkpoint, arrays, origin, may_search=key is None, strict=strict
        )
        left_on_meta = [name for name in skipped if name in unsaved]
        del finder, unsaved  # which would keep alive the arrays that are replaced
        _look_for_damage(steps, checkpoint, progress)
        total = sum(array.nbytes for _, _, array in steps)
        with progress_bar(progress, "Loading", total) as bar:
            _fill(steps, checkpoint, bar)
    if left_on_meta:
        warn(f"the model still has {listing(left_on_meta)} on the meta device, and cannot be used")
    return skipped


def _unsaved(finder: ArrayFinder) -> dict[str, Found]:
    """What a model on the meta device lacks beside its weights, such as non-persistent buffers."""
    on_meta = {n: f for n, f in finder.arrays.items() if _is_on_meta(f)}
    others = {name: found for name, found in on_meta.items() if found.not_a_weight}
    return others if len(others) < len(on_meta) or len(others) == len(finder.arrays) else {}


def _plan(
    model: Any,
    finder: ArrayFinder,
    checkpoint: Checkpoint,
    arrays: dict[str, Any],
    origin: object,
    *,
    may_search: bool,
    strict: bool,
) -> tuple[deque[_Step], list[str]]:
    """Check everything that can be checked first. Returns what to set, and the names to skip."""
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
    if unsaved := _unsaved(finder):
        targets |= unsaved
        arrays = _with_unsaved(matching.aligned(arrays, targets), unsaved)
    if len(keys) > 1:
        arrays = {name: array for name, array in arrays.items() if name not in targets}
    problems = dict(_mismatches(targets, arrays, checkpoint))
    extras = matching.extra_names(arrays, targets, {CONSTANTS, *finder.not_weights})
    problems |= dict.fromkeys(extras, "extra")
    steps = deque((name, f, arrays[name]) for name, f in targets.items() if name not in problems)
    if len(keys) > 1:
        reason = f"several parts fit equally well. Choose one with key=: {listing(keys)}"
    elif len(problems) > _FEW and not any(name in arrays for name in finder.weights):
        reason = (
            f"no name matches, such as the model's {listing(list(targets), 3)}.\n"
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


def _with_unsaved(arrays: dict[str, Any], unsaved: matching.Targets) -> dict[str, Any]:
    """Add what the model can make again, unless the source has it, as a whole model does."""
    arrays = dict(arrays)
    for name, found in unsaved.items():
        if name not in arrays or not matching.has_shape(found, arrays[name].shape):
            with contextlib.suppress(ValueError):  # and it is listed as a mismatch
                arrays[name] = found.accessor.get(found.array)
    return arrays


def _mismatches(
    targets: matching.Targets, arrays: Mapping[str, Any], checkpoint: Checkpoint
) -> Iterator[tuple[str, str]]:
    first_names: dict[int, str] = {}
    for name, found in targets.items():
        if name not in arrays:
            yield name, _UNSAVED if found.not_a_weight and _is_on_meta(found) else "missing"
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
            with checkpoint.reading(name):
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
    if np.can_cast(stored.dtype, wanted):
        return None
    is_complex = "complex" in wanted.name
    if (is_complex or is_floating(wanted)) and overflows(values, wanted):
        return f"holds values that are too large for the model's {wanted}"
    if is_complex or (is_floating(wanted) and stored.dtype.kind != "c"):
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


def _look_for_damage(steps: deque[_Step], checkpoint: Checkpoint, is_shown: bool) -> None:
    """Read each array through, and keep none of it. One that is cast down has been read."""
    unread = {
        name: array
        for name, found, array in (steps if checkpoint.can_show_damage else ())
        if np.can_cast(array.dtype, _dtype_of(found)) or as_lazy(array).is_raw
    }
    total = sum(array.nbytes for array in unread.values())
    with progress_bar(is_shown and bool(unread), "Checking", total) as bar:
        for name, array in unread.items():
            with checkpoint.reading(name):
                for _, slab in slabs(array):
                    if bar:
                        bar(slab.nbytes)


def _fill(steps: deque[_Step], checkpoint: Checkpoint, progress: Progress | None) -> None:
    """Take the steps, and let go of each, so that an array that is replaced is freed."""
    total, done = len(steps), 0
    made: dict[int, Any] = {}  # by the id of each array that has been set: what took its place
    try:
        while steps:
            name, found, source = steps.popleft()
            if id(found.array) not in made:
                made[id(found.array)] = _set(name, found, source, checkpoint)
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


def _set(name: str, found: Found, source: Any, checkpoint: Checkpoint) -> Any:
    with checkpoint.reading(name):
        values = np.asarray(source)
    if values.dtype.kind == "c" and "complex" not in _dtype_of(found).name:
        values = values.real
    write: Any = found.accessor.assign or found.accessor.remake
    return write(found.array, values)


def _is_on_meta(found: Found) -> bool:
    return getattr(found.array, "is_meta", False) is True
