"""Give arrays another dtype without reading them. Each piece is converted as it is read."""

from typing import Any

import numpy as np

from gpupickle.arrays.computed import Elements
from gpupickle.arrays.lazy import LazyArray, as_lazy, slabs
from gpupickle.arrays.memory import Memory, address_of
from gpupickle.errors import OptionError, warn
from gpupickle.format.strides import Array, Layout, dtype_name, numpy_dtype

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_ALIASES = {
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}
_LARGEST_E4M3 = 448.0


def float_dtype(given: Any) -> np.dtype[Any]:
    """The floating-point dtype that a caller gave by name, or as torch's or NumPy's."""
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in _FLOATS:
        raise OptionError(f"dtype must be one of {', '.join(_FLOATS)}; not {given!r}")
    return numpy_dtype(name)


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def overflows(values: Array, dtype: np.dtype[Any]) -> bool:
    """Whether some finite real numbers lie beyond the range of a floating-point dtype."""
    import ml_dtypes

    is_real = is_floating(values.dtype) or values.dtype.kind in "iu"
    if not (is_real and is_floating(dtype) and values.size) or np.can_cast(values.dtype, dtype):
        return False
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        if -largest <= float(values.min()) and float(values.max()) <= largest:
            return False
        parts = (np.abs(slab.astype(np.float64)) for _, slab in slabs(values))
        return any(((largest < part) & (part < np.inf)).any() for part in parts)


class Caster:
    """Casts the arrays of one file. Those that shared memory still do."""

    def __init__(self) -> None:
        self._memories: dict[tuple[Any, ...], _Cast] = {}

    def __call__(self, array: Array | LazyArray, dtype: np.dtype[Any]) -> LazyArray:
        array = as_lazy(array)
        if array.dtype == dtype:
            return array
        old = array.dtype.itemsize
        if any(stride % old for stride in array.record.layout.strides):  # a field of a structure
            array = array.mapped(np.asarray)
        record, new = array.record, dtype.itemsize
        first, origin = divmod(record.start, old)
        key = record.memory, origin, array.dtype, dtype
        memory = self._memories.setdefault(key, _Cast(*key))
        strides = tuple(stride // old * new for stride in record.layout.strides)
        layout = Layout(dtype_name(dtype), array.shape, strides)
        return LazyArray(record._replace(layout=layout, memory=memory, start=first * new), dtype)


class _Cast(Elements):
    """A memory that holds elements of the `stored` dtype from `origin` on, as another dtype."""

    def __init__(
        self, memory: Memory, origin: int, stored: np.dtype[Any], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(dtype)
        self.ordered = memory.ordered
        self._memory, self._origin, self._stored = memory, origin, stored

    def elements(self, first: int, stop: int) -> Array:
        values = np.empty(stop - first, self._stored)
        self._memory.read(self._origin + first * values.itemsize, address_of(values), values.nbytes)
        if overflows(values, self.dtype):
            warn(f"some values are too large for {self.dtype}, and are lost: choose a wider dtype")
        with np.errstate(all="ignore"):
            return _rounded(values, self.dtype)


def _rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert as torch does. It goes to any smaller float by way of float32, so rounds twice."""
    if is_floating(dtype) and dtype.itemsize < 4:
        values = values.astype(np.float32, copy=False)
    if dtype.name == "float8_e4m3fn":  # which has no infinity
        values = values.clip(-_LARGEST_E4M3, _LARGEST_E4M3)
    return values.astype(dtype)
