"""`load(dtype=)`: give the floating-point arrays of a load another dtype as they are read."""

from collections import defaultdict
from typing import Any

import numpy as np

from gpupickle.arrays.cast import float_dtype, is_floating, overflows, rounded
from gpupickle.errors import LoadError, listing
from gpupickle.format.index import Index, View
from gpupickle.format.strides import Array, Layout, dtype_name, itemsize, numpy_dtype
from gpupickle.objects.arrays import ArrayFinder

_SLAB = 1 << 18  # elements


class Casting:
    """The `dtype=` of one load."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = float_dtype(dtype)
        self.name = dtype_name(self.dtype)
        self._has_overflowed = False

    def changes(self, stored: str) -> bool:
        """Whether arrays with the dtype of this name are cast. Packed 4-bit ones cannot be."""
        is_float = stored.startswith(("float", "bfloat")) and not stored.endswith("_x2")
        return is_float and stored != self.name

    def array(self, values: Array) -> Array:
        """An array's values, cast if they are floating-point."""
        if not (is_floating(values.dtype) and self.changes(values.dtype.name)):
            return values
        self._has_overflowed |= overflows(np.asarray(values), self.dtype)
        with np.errstate(all="ignore"):
            return rounded(values, self.dtype)

    def bytes(self, data: Array, stored: str) -> Array:
        """The same for the bytes of elements of the dtype `stored`."""
        values = data.view(numpy_dtype(stored))
        result = np.empty(len(values), self.dtype)
        for start in range(0, len(values), _SLAB):
            result[start : start + _SLAB] = self.array(values[start : start + _SLAB])
        return result.view(np.uint8)

    def scaled(self, nbytes: int, stored: str) -> int:
        """What a size, an offset or a stride becomes."""
        return nbytes // itemsize(stored) * self.dtype.itemsize

    def index(self, index: Index) -> tuple[Index, dict[int, str]]:
        """An index as it is after the cast, and the stored dtype of each payload that changes.

        A payload that is also viewed as another dtype is left to `finish`.
        """
        views = defaultdict(list)
        for entry in index.entries:
            if type(entry) is View:
                views[entry.payload].append(entry)
        stored = {
            number: each[0].layout.dtype
            for number, each in views.items()
            if self.changes(each[0].layout.dtype) and _is_uniform(each, index.payloads[number][0])
        }

        def cast(entry: Any) -> Any:
            if type(entry) is not View or entry.payload not in stored:
                return entry
            old, shape, strides = entry.layout
            layout = Layout(self.name, shape, tuple(self.scaled(each, old) for each in strides))
            return View(entry.payload, self.scaled(entry.offset, old), layout)

        payloads = list(index.payloads)
        for number, old in stored.items():
            payloads[number] = payloads[number]._replace(
                nbytes=self.scaled(payloads[number][0], old)
            )
        entries = list(map(cast, index.entries))
        return index._replace(payloads=payloads, entries=entries), stored

    def finish(self, root: Any) -> Any:
        """Cast the arrays that a library has made itself, and refuse values that did not fit."""
        top, done = [root], {}
        arrays = ArrayFinder(top).arrays
        for found in arrays.values():
            if found.accessor.recast:
                found.accessor.recast(found.array, self)
            elif isinstance(found.array, np.ndarray) and found.replace:
                if id(found.array) not in done:
                    done[id(found.array)] = self.array(found.array)
                if done[id(found.array)] is not found.array:
                    found.replace(done[id(found.array)])
        if self._has_overflowed:
            names = [name for name, f in ArrayFinder(top[0]).arrays.items() if self._is_lost(f)]
            raise LoadError(
                f"some values of {listing(names) or 'its arrays'} are too large for {self.name}: "
                "choose a wider dtype"
            )
        return top[0]

    def _is_lost(self, found: Any) -> bool:
        if found.accessor.refusal(found.array):
            return False
        values = found.accessor.get(found.array)
        return is_floating(values.dtype) and not np.isfinite(values).all()


def _is_uniform(views: list[View], nbytes: int) -> bool:
    """Whether a payload is whole elements of one dtype, to each of its views."""
    dtypes = {view.layout.dtype for view in views}
    steps = (step for view in views for step in (nbytes, view.offset, *view.layout.strides))
    size = itemsize(views[0].layout.dtype)
    return len(dtypes) == 1 and not any(step % size for step in steps)
