"""Give arrays another dtype without reading them. Each piece is converted as it is read."""

from typing import Any

import numpy as np

from gpupickle.arrays.lazy import Elements, LazyArray, as_lazy, slabs
from gpupickle.arrays.memory import Memory, address_of
from gpupickle.errors import OptionError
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


def float_dtype(given: Any) -> np.dtype[Any]:
    """The floating-point dtype that a caller gave by name, or as torch's or NumPy's."""
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in _FLOATS:
        raise OptionError(f"dtype must be one of {', '.join(_FLOATS)}; not {given!r}")
    return numpy_dtype(name)


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def overflows(array: Array | LazyArray, dtype: np.dtype[Any]) -> bool:
    """Whether some of an array's numbers lie beyond the range of a real or complex float dtype."""
    import ml_dtypes

    if np.can_cast(array.dtype, dtype):
        return False
    info = ml_dtypes.finfo(dtype)
    largest = float(info.max) * (1 + float(info.eps) / 4)  # up to here, values round down to it
    has_infinity = np.isinf(info.dtype.type(np.inf))

    def is_beyond(part: Array) -> bool:
        if not part.size or -largest <= float(part.min()) <= float(part.max()) <= largest:
            return False
        sizes = np.abs(part.astype(np.float64))
        return bool(((sizes > largest) & (np.isfinite(part) | ~has_infinity)).any())

    with np.errstate(all="ignore"):
        return any(is_beyond(x.view(x.real.dtype)) for x in (s.ravel() for _, s in slabs(array)))


class Caster:
    """Casts the arrays of one file. Those that shared memory still do."""

    def __init__(self) -> None:
        self._memories: dict[tuple[Any, ...], _Cast] = {}

    @property
    def may_have_overflowed(self) -> bool:
        """Whether a value that was read did not fit. It may have lain in a gap of its array."""
        return any(memory.has_overflowed for memory in self._memories.values())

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
        self.has_overflowed = False
        self._memory, self._origin, self._stored = memory, origin, stored

    def elements(self, first: int, stop: int) -> Array:
        values = np.empty(stop - first, self._stored)
        self._memory.read(self._origin + first * values.itemsize, address_of(values), values.nbytes)
        if is_floating(self.dtype) and overflows(values, self.dtype):
            self.has_overflowed = True
        with np.errstate(all="ignore"):
            return rounded(values, self.dtype)


def rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert as torch does. It goes to any smaller float by way of float32, so rounds twice."""
    if is_floating(dtype) and dtype.itemsize < 4:
        values = values.astype(np.float32, copy=False)
    return values.astype(dtype)
