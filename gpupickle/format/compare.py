"""Compare an example's outputs with those that were recorded."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupickle.errors import as_damage
from gpupickle.format.example import array_of
from gpupickle.format.strides import Array
from gpupickle.replay.outputs import PYTHON_FLOAT, Outputs


class Precision(NamedTuple):
    rtol: float  # what a whole model's rounding may add up to
    epsilon: float  # the step between two numbers, relative to them


ALL_NAN = " is all NaN"

_EXACT = Precision(0, 0)
# By dtype. A GPU may round the inputs of each float32 product to TF32, which has float16's 10 bits.
_PRECISIONS = {
    "float64": Precision(1e-6, 2**-52),
    "float32": Precision(5e-3, 2**-23),
    "float16": Precision(1e-2, 2**-10),
    "bfloat16": Precision(5e-2, 2**-7),
}
_PARTS = {"complex128": "float64", "complex64": "float32"}
_LEAST_SHARE = 0.01  # of a model's values, for their dtype to count as its precision
_MOST_AXES = 3  # of scores by class. More are an image's or a cache's, and the last is no class
_LONGEST_TEXT = 60


class Tolerance(NamedTuple):
    rtol: float | None  # these two are the caller's
    atol: float | None
    of_model: Precision | None  # a float32 output of bfloat16 weights is only as good as those

    def for_array(self, expected: Array, dtypes: Iterable[str]) -> tuple[float, float]:
        """The relative and the absolute tolerance for an output that has had these dtypes."""
        rtol = self._precision(dtypes).rtol if self.rtol is None else self.rtol
        return rtol, rtol * _scale(expected) if self.atol is None else self.atol

    def for_tie(self, expected: Array, dtypes: Iterable[str]) -> tuple[float, float]:
        """The same, for two scores to count as equal. Each may have been rounded by a step."""
        if self.rtol is None and self.atol is None:
            return 2 * self._precision(dtypes).epsilon, 0
        return self.for_array(expected, dtypes)

    def _precision(self, dtypes: Iterable[str]) -> Precision:
        unknown = self.of_model or _PRECISIONS["float32"]
        own = max(unknown if name == PYTHON_FLOAT else _precision_of(name) for name in dtypes)
        return own if own is _EXACT else max(own, self.of_model or own)


def _precision_of(dtype: str) -> Precision:
    dtype = _PARTS.get(dtype, dtype)
    if dtype.startswith(("float8_", "float6_", "float4_")):
        return _PRECISIONS["bfloat16"]
    is_inexact = dtype.startswith(("float", "complex"))
    return _PRECISIONS.get(dtype, _PRECISIONS["float64"] if is_inexact else _EXACT)


def precision_of_model(arrays: Iterable[Any]) -> Precision | None:
    """The precision of the coarsest floating dtype that a model has much of."""
    counts: Counter[Precision] = Counter()
    for array in arrays:
        counts[_precision_of(_dtype_name(array.dtype))] += math.prod(array.shape)
    del counts[_EXACT]
    return max((p for p, n in counts.items() if n >= _LEAST_SHARE * counts.total()), default=None)


def _dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def only_nan(outputs: Outputs) -> list[str]:
    """Say which outputs are all NaN, and so no answer even if they were recorded so.

    A loss or a frame's column may well be, as long as there are other numbers.
    """
    arrays = {path: array_of(leaf) for path, leaf in outputs.items() if isinstance(leaf, dict)}
    floats = {path: each for path, each in arrays.items() if each.dtype.kind in "fc" and each.size}
    empty = [path for path, each in floats.items() if np.isnan(each).all()]
    return [path + ALL_NAN for path in empty if floats[path].ndim > 1 or len(empty) == len(floats)]


def _tables(outputs: Outputs) -> Iterator[tuple[str, list[str]]]:
    """The outputs that may be scores by class, each as its path and the paths of its leaves.

    The classes are an array's last axis, the keys of a dict or the columns of a frame.
    """
    columns = defaultdict(list)
    for path, leaf in outputs.items():
        if isinstance(leaf, dict) and array_of(leaf).dtype.kind == "f" and all(leaf["shape"]):
            axes, holder = len(leaf["shape"]), path.rpartition("[")[0]
            is_labelled = path.endswith("']") or f"{holder}.columns" in outputs
            if 0 < axes <= _MOST_AXES:
                yield path, [path]
            if path.endswith("]") and (axes == 0 or (axes == 1 and is_labelled)):
                columns[holder, tuple(leaf["shape"])].append(path)
    yield from ((holder, paths) for (holder, _), paths in columns.items() if paths[1:])


def _scale(expected: Array) -> float:
    """The size of an array's ordinary values, to which the rounding of those near zero is tied.

    That is its largest value, up to 2. Beyond, it is the lower quartile, so that a mask of -1e9 or
    a column of pixel positions hides nothing.
    """
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    return max(min(float(sizes.max()), 2), float(np.quantile(sizes, 0.25))) if sizes.size else 0


class Comparison:
    """The largest difference between two sets of outputs, and each way in which they disagree."""

    def __init__(self, expected: Outputs, found: Outputs, tolerance: Tolerance) -> None:
        self.mismatches: list[str] = []
        self._tolerance = tolerance
        self._differences: list[tuple[bool, float, dict[str, Any]]] = []
        with as_damage("the example's outputs are not valid"):
            for path in {**expected, **found}:
                old, new = expected.get(path), found.get(path)
                if isinstance(old, dict) and isinstance(new, dict) and old["shape"] == new["shape"]:
                    self._compare_arrays(path, old, new)
                elif old != new:
                    self.mismatches.append(
                        f"{path} was {_brief(old, new)}, and is {_brief(new, old)}"
                    )
            for name, paths in () if self.mismatches else _tables(expected):
                self._compare_tops(name, [expected[p] for p in paths], [found[p] for p in paths])

    @property
    def largest(self) -> dict[str, Any] | None:
        """The largest of the differences that are too large, or else of all."""
        return max(self._differences, key=lambda row: row[:2])[2] if self._differences else None

    def _compare_tops(self, path: str, old: list[Any], new: list[Any]) -> None:
        """Scores that are close enough may still pick another class, which is another answer."""
        before, after = _scores(old), _scores(new)
        rtol, atol = self._tolerance.for_tie(before, [leaf["dtype"] for leaf in old + new])
        top = before.max(-1)
        rival = np.take_along_axis(before, after.argmax(-1)[..., None], -1)[..., 0]
        if count := int(np.sum(~np.isclose(rival, top, rtol, atol))):
            self.mismatches.append(
                f"{path} has another top class in {count:,} of {top.size:,} rows"
            )

    def _compare_arrays(self, path: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        expected, found = array_of(old), array_of(new)
        if {expected.dtype.kind, found.dtype.kind} - set("biufc"):  # dates and spans of time
            if expected.astype(str).tolist() != found.astype(str).tolist():
                self.mismatches.append(f"{path} has other values")
            return
        wide = np.result_type(expected, found, np.float64)
        is_same = (expected == found) | ((expected != expected) & (found != found))
        before, after = expected.astype(wide), found.astype(wide)
        rtol, atol = self._tolerance.for_array(before, (old["dtype"], new["dtype"]))
        with np.errstate(all="ignore"):
            gaps = np.where(
                is_same, 0, np.nan_to_num(abs(after - before), nan=np.inf, posinf=np.inf)
            )
            is_close = np.isfinite(gaps) & (gaps <= atol + rtol * abs(before))
        is_wrong = ~(is_same | is_close) if rtol or atol else ~is_same  # floats blur large integers
        if count := int(is_wrong.sum()):
            self.mismatches.append(f"{path} differs in {count:,} of {gaps.size:,} values")
        if gaps.size:
            at = np.unravel_index(np.where(is_wrong | (not count), gaps, -1).argmax(), gaps.shape)
            difference = {
                "size": _number(gaps[at]),
                "at": path + (f"[{', '.join(map(str, at))}]" if at else ""),
                "expected": _number(expected[at]),
                "found": _number(found[at]),
                "rtol": rtol,
                "atol": atol,
            }
            self._differences.append((count > 0, float(gaps[at]), difference))


def _scores(leaves: list[Any]) -> Array:
    """A table's values with the classes on the last axis. A NaN is never the top."""
    values = np.stack([array_of(leaf) for leaf in leaves], -1) if leaves[1:] else array_of(*leaves)
    return np.where(np.isnan(values), -np.inf, values.astype(np.float64))


def _number(value: Any) -> Any:
    """A number as JSON holds it."""
    return value.item() if np.isfinite(value) and not np.iscomplexobj(value) else str(value)


def _brief(leaf: str | dict[str, Any] | None, other: Any) -> str:
    """Describe an output. Of a long text, show where it departs from the other."""
    if not isinstance(leaf, str):
        return "absent" if leaf is None else f"{leaf['dtype']} of shape {tuple(leaf['shape'])}"
    pairs = enumerate(zip(leaf, other if isinstance(other, str) else "", strict=False))
    shared = next((n for n, (a, b) in pairs if a != b), 0)
    start = max(shared - _LONGEST_TEXT // 2, 0)
    end = start + _LONGEST_TEXT
    return "..." * (start > 0) + leaf[start:end] + "..." * (end < len(leaf))
