"""Compare an example's outputs with those that were recorded."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpupickle.errors import as_damage
from gpupickle.format.example import array_of
from gpupickle.format.strides import Array
from gpupickle.replay.outputs import PYTHON_FLOAT, Outputs

# By dtype. A GPU may round the inputs of each float32 product to TF32, which has float16's 10 bits.
_RTOL = {"float64": 1e-6, "float32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}
_PARTS = {"complex128": "float64", "complex64": "float32"}
_LEAST_SHARE = 0.01  # of a model's values, for their dtype to count as its precision
_LONGEST_TEXT = 60


class Tolerance(NamedTuple):
    rtol: float | None  # these two are the caller's
    atol: float | None
    of_model: float | None  # a float32 output of bfloat16 weights is only as good as those

    def for_array(self, expected: Array, dtypes: Iterable[str]) -> tuple[float, float]:
        """The relative and the absolute tolerance for an output that has had these dtypes."""
        unknown = self.of_model or _RTOL["float32"]
        suited = max(unknown if name == PYTHON_FLOAT else _rtol_of(name) for name in dtypes)
        rtol = (suited and max(suited, self.of_model or 0)) if self.rtol is None else self.rtol
        return rtol, rtol * _scale(expected) if self.atol is None else self.atol


def _rtol_of(dtype: str) -> float:
    """Zero for a dtype that is exact."""
    dtype = _PARTS.get(dtype, dtype)
    if dtype.startswith(("float8_", "float6_", "float4_")):
        return _RTOL["bfloat16"]
    return _RTOL.get(dtype, _RTOL["float64"] if dtype.startswith(("float", "complex")) else 0)


def rtol_of_model(arrays: Iterable[Any]) -> float | None:
    """The tolerance that suits the coarsest floating dtype that a model has much of."""
    counts: Counter[float] = Counter()
    for array in arrays:
        counts[_rtol_of(array.dtype.name)] += math.prod(array.shape)
    del counts[0]
    return max((r for r, n in counts.items() if n >= _LEAST_SHARE * counts.total()), default=None)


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

    @property
    def largest(self) -> dict[str, Any] | None:
        """The largest of the differences that are too large, or else of all."""
        return max(self._differences, key=lambda row: row[:2])[2] if self._differences else None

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
