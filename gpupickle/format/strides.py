"""How an array's elements lie in a run of bytes."""

import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

NUMPY_DTYPES = {
    "bool": "|b1",
    **{f"int{8 * n}": f"<i{n}" for n in (1, 2, 4, 8)},
    **{f"uint{8 * n}": f"<u{n}" for n in (1, 2, 4, 8)},
    **{f"float{8 * n}": f"<f{n}" for n in (2, 4, 8)},
    **{f"complex{8 * n}": f"<c{n}" for n in (8, 16)},
}
_NAMES = {np.dtype(code): name for name, code in NUMPY_DTYPES.items()}
_NUMPY_CODE = r"[<>|][biufcSUV]\d{1,9}|[<>][mM]8(\[\d{0,9}[A-Za-z]{1,2}\])?"
# The types that NumPy lacks, under the names that torch and ml_dtypes share, by item size.
_OTHER_DTYPES = {
    1: r"float[468]_e\dm\d\w{0,10}|u?int[1-7]|bits(8|1x8|2x4|4x2)",
    2: r"bfloat16|bits16",
    4: r"b?complex32",
}
_MAX_DIMENSIONS = 64


class Layout(NamedTuple):
    """A dtype's name, a shape, and strides in bytes."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Any) -> "Layout":
        """The layout of a NumPy array, or of anything with the same three attributes."""
        return cls(dtype_name(array.dtype), array.shape, array.strides)

    @classmethod
    def dense(cls, dtype: str, shape: tuple[int, ...]) -> "Layout":
        """A layout in C order."""
        size = itemsize(dtype)
        return cls(dtype, shape, tuple(size * math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @property
    def nbytes(self) -> int:
        return itemsize(self.dtype) * math.prod(self.shape)


class Extent(NamedTuple):
    """The bytes that a layout reaches, counted from its first element."""

    low: int
    high: int
    has_gaps: bool
    itemsize: int


@functools.lru_cache(maxsize=4096)
def extent(layout: Layout) -> Extent:
    """Measure a layout. Raises `ValueError` for one that no array can have."""
    dtype, shape, strides = layout
    size = itemsize(dtype)
    if len(shape) != len(strides) or len(shape) > _MAX_DIMENSIONS:
        raise ValueError(f"shape {shape} does not go with strides {strides}")
    if any(type(n) is not int or abs(n) >= 1 << 63 for n in shape + strides):
        raise ValueError(f"shape {shape} and strides {strides} must be 64-bit integers")
    if min(shape, default=0) < 0 or size * math.prod(filter(None, shape)) >= 1 << 63:
        raise ValueError(f"no array has shape {shape}")
    if 0 in shape:
        return Extent(0, 0, False, size)
    steps = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    low = sum(step for step in steps if step < 0)
    high = sum(step for step in steps if step > 0) + size
    distinct = math.prod(n for n, stride in zip(shape, strides, strict=True) if stride)
    return Extent(low, high, high - low > distinct * size, size)


def check_bounds(layout: Layout, offset: int, nbytes: int) -> None:
    """Raise `ValueError` unless an array that starts at `offset` stays within `nbytes`."""
    reach = extent(layout)
    if offset + reach.low < 0 or offset + reach.high > nbytes:
        raise ValueError(f"an array of shape {layout.shape} reaches outside its {nbytes} bytes")


@functools.lru_cache(maxsize=256)
def itemsize(dtype: str) -> int:
    """The bytes in one element. Raises `ValueError` for an unknown name."""
    if dtype in NUMPY_DTYPES or re.fullmatch(_NUMPY_CODE, dtype):
        try:
            return np.dtype(dtype).itemsize
        except TypeError:
            pass
    for size, names in _OTHER_DTYPES.items():
        if re.fullmatch(names, dtype):
            return size
    raise ValueError(f"unknown dtype {dtype!r}")


def is_numpy_dtype(dtype: str) -> bool:
    """Whether NumPy knows this dtype without the help of ml_dtypes."""
    return dtype in NUMPY_DTYPES or dtype[0] in "<>|"


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Name a NumPy dtype. One that a name cannot describe counts as so many opaque bytes."""
    if dtype in _NAMES:
        return _NAMES[dtype]
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name
    return dtype.str if re.fullmatch(_NUMPY_CODE, dtype.str) else f"|V{dtype.itemsize}"


@functools.lru_cache(maxsize=256)
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy dtype of a name. One that only torch has becomes unsigned integers."""
    if is_numpy_dtype(dtype):
        return np.dtype(dtype)
    import ml_dtypes

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype, f"u{itemsize(dtype)}"))
    return found


def view(block: Any, layout: Layout, offset: int) -> Array:
    """A NumPy array over the bytes of `block`."""
    return np.ndarray(layout.shape, numpy_dtype(layout.dtype), block, offset, layout.strides)
