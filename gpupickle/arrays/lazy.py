"""The arrays of a load that imports nothing. They stay in the file until they are asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpupickle.arrays.allocate import allocate_each
from gpupickle.arrays.library import Library
from gpupickle.arrays.memory import Deferred, Memory, address_of
from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.record import Record
from gpupickle.format.strides import Array, Layout, numpy_dtype


class LazyArray:
    """An array that has not been placed: a `Record`, which NumPy reads when it needs the values.

    It is no `ndarray`, so that nothing can take its values without reading them.
    """

    __slots__ = ("dtype", "record")

    def __init__(self, record: Record, dtype: np.dtype[Any] | None = None) -> None:
        """`dtype` is for one that the layout cannot name, such as a structured one."""
        self.record = record
        self.dtype = numpy_dtype(record.layout.dtype) if dtype is None else dtype

    @classmethod
    def of_bytes(cls, memory: Memory, start: int, nbytes: int) -> "LazyArray":
        return cls(Record(Layout("uint8", (nbytes,), (1,)), "numpy", "cpu", memory, start, None))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.record.layout.shape

    @property
    def nbytes(self) -> int:
        return self.record.layout.nbytes

    def viewed(self, layout: Layout, offset: int = 0, dtype: Any = None) -> "LazyArray":
        """Another array over the same bytes, which begins `offset` bytes after this one."""
        record = self.record
        return LazyArray(record._replace(layout=layout, start=record.start + offset), dtype)

    def mapped(self, function: Callable[[Array], Array], dtype: str = "") -> "LazyArray":
        """An array of the same shape whose values are `function` of these."""
        layout = Layout.dense(dtype or self.record.layout.dtype, self.shape)
        memory = Deferred(lambda: function(np.asarray(self)))
        return LazyArray(self.record._replace(layout=layout, memory=memory, start=0))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(read_together([self])[0], dtype)

    def __setstate__(self, state: Any) -> None:
        """Ignore a state, which a file gives to what it takes for a tensor."""


class LazyLibrary(Library):
    """Stands in for a library in an inert load. Its blocks are lazy arrays of bytes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def adopt(self, host: Array) -> Any:
        return LazyArray(Record.of(host, "numpy", "cpu", None))

    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        _, _, _, memory, start, _, owner = block.record
        return LazyArray(Record(layout, self._name, device, memory, start + offset, None, owner))


def record_of_host(array: Array | LazyArray) -> Record:
    return array.record if isinstance(array, LazyArray) else Record.of(array, "numpy", "cpu", array)


def read_together(arrays: Sequence[LazyArray]) -> list[Array]:
    """Read some arrays. Those that overlap in the file share memory here too."""
    packing = Packing([array.record for array in arrays])
    blocks = allocate_each([payload.nbytes for payload in packing.payloads])
    for block, fetch in zip(blocks, packing.fetches, strict=True):
        fetch(0, address_of(block), block.nbytes)
    views = (packing.views[number] for number in range(len(arrays)))
    return [
        np.ndarray(layout.shape, array.dtype, blocks[payload], offset, layout.strides)
        for array, (payload, offset, layout) in zip(arrays, views, strict=True)
    ]
