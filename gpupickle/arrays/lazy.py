"""Arrays that are read from a file, or worked out, only when their values are asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupickle.arrays.allocate import allocate_each
from gpupickle.arrays.library import Library
from gpupickle.arrays.memory import Memory, address_of, bytes_at
from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.record import Reached, Record, reaches_of
from gpupickle.errors import listing, warn
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, Layout, dtype_name, is_numpy_dtype, numpy_dtype

# Memories whose elements are worked out as they are read, a few at a time.

Box = tuple[slice, ...]  # a start and a stop on each axis of an array


class Elements(Memory):
    """The base of a memory that is a row of elements of one dtype."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype

    def elements(self, first: int, stop: int) -> Array:
        """The elements from `first` to `stop`, side by side."""
        raise NotImplementedError

    def read(self, start: int, address: int, nbytes: int) -> None:
        target, size = bytes_at(address, nbytes), self.dtype.itemsize
        for done in range(0, nbytes, PIECE):
            piece = target[done : done + PIECE]
            first, skipped = divmod(start + done, size)
            found = self.elements(first, first + math.ceil((skipped + piece.size) / size))
            piece[:] = found.view(np.uint8)[skipped : skipped + piece.size]


class Computed(Elements):
    """A C-ordered array of which `values_in` gives any box. It reads them from `sources`."""

    ordered = True

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        values_in: Callable[[Box], Any],
        sources: Sequence[Record] = (),
    ) -> None:
        super().__init__(dtype)
        self.sources = sources
        self._shape = shape
        self._values_in = values_in

    def elements(self, first: int, stop: int) -> Array:
        parts = (self._values_in(box) for box in _boxes(self._shape, first, stop))
        rows = [np.ravel(np.asarray(part, self.dtype)) for part in parts]
        return np.concatenate(rows, dtype=self.dtype)


def _boxes(shape: tuple[int, ...], first: int, stop: int) -> Iterator[Box]:
    """The boxes that hold the elements from `first` to `stop`, counted in C order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while first < stop:
        number, within = divmod(first, row)
        if not within and (rows := (stop - first) // row):
            yield slice(number, number + rows), *(slice(0, length) for length in shape[1:])
            first += rows * row
            continue
        end = min(row, within + stop - first)
        yield from ((slice(number, number + 1), *box) for box in _boxes(shape[1:], within, end))
        first += end - within


def tiles(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Cut an array into boxes of at most `most` elements, which follow one another in C order."""
    whole = tuple(slice(0, length) for length in shape)
    if math.prod(shape) <= most:
        yield whole
        return
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for index in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            rows = slice(start, min(start + step, shape[axis]))
            yield *(slice(n, n + 1) for n in index), rows, *whole[axis + 1 :]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


# The arrays of a load that imports nothing. They stay in the file until they are asked for.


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

    @classmethod
    def computed(
        cls,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        values_in: Callable[[Box], Any],
        sources: Sequence["LazyArray"] = (),
    ) -> "LazyArray":
        """An array of which `values_in` gives any box. It has its first source's library."""
        records = [source.record for source in sources]
        library, device = records[0][1:3] if records else ("numpy", "cpu")
        layout = Layout.dense(dtype_name(dtype), shape)
        if sources and sources[0].is_raw and sources[0].dtype == dtype:
            layout = layout._replace(dtype=records[0].layout.dtype)
        memory = Computed(shape, dtype, values_in, records)
        return cls(Record(layout, library, device, memory, 0, None), dtype)

    @property
    def is_raw(self) -> bool:
        """Whether only torch has its dtype, so that NumPy sees its bits as unsigned integers."""
        return is_raw(self.record.layout.dtype)

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biufc" or self.dtype.type.__module__ == "ml_dtypes"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.record.layout.shape

    @property
    def nbytes(self) -> int:
        return self.record.layout.nbytes

    def with_fields(self) -> Record:
        """Its record, which for a structured array also tells which of its bytes are fields."""
        if not self.dtype.names:
            return self.record
        like = np.empty(0, self.dtype)
        like.flags.writeable = not self.record.is_read_only
        return self.record._replace(array=like)

    def viewed(self, layout: Layout, offset: int = 0, dtype: Any = None) -> "LazyArray":
        """Another array over the same bytes, which begins `offset` bytes after this one."""
        record = self.record
        return LazyArray(record._replace(layout=layout, start=record.start + offset), dtype)

    def part(self, box: Box) -> "LazyArray":
        layout = self.record.layout
        offset = sum(axis.start * stride for axis, stride in zip(box, layout.strides, strict=True))
        return self.viewed(layout._replace(shape=shape_of(box)), offset, self.dtype)

    def mapped(self, function: Callable[[Array], Array]) -> "LazyArray":
        """An array of the same shape and dtype, with `function` applied to each element."""
        return LazyArray.computed(
            self.shape, self.dtype, lambda box: function(np.asarray(self.part(box))), [self]
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(read_together([self])[0], dtype)

    def __setstate__(self, state: Any) -> None:
        """Ignore a state, which a file gives to what it takes for a tensor."""


class LazyStorage(LazyArray):
    """A torch storage, which is saved again as one. `kind` is torch's name for its elements."""

    __slots__ = ("kind",)

    def __init__(self, record: Record, kind: str) -> None:
        super().__init__(record)
        self.kind = kind


class LazyLibrary(Library):
    """Takes the place of a library in a lazy load. Its blocks are lazy arrays of bytes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def adopt(self, host: Array) -> Any:
        return LazyArray(Record.of(host, "numpy", "cpu", None))

    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        _, _, _, memory, start, _, owner = block.record
        return LazyArray(Record(layout, self._name, device, memory, start + offset, None, owner))


def record_of_host(array: Array | LazyArray) -> Record:
    return array.record if isinstance(array, LazyArray) else Record.of(array, "numpy", "cpu", array)


def as_lazy(array: Array | LazyArray) -> LazyArray:
    return array if isinstance(array, LazyArray) else LazyArray(record_of_host(array), array.dtype)


def is_raw(dtype: str) -> bool:
    """Whether only torch has the dtype of this name, as it has float4_e2m1fn_x2 and bits8."""
    return not is_numpy_dtype(dtype) and numpy_dtype(dtype).name != dtype


def warn_of_raw(names: list[str]) -> None:
    if names:
        warn(
            f"NumPy has no dtype for {listing(names)}, so you get the raw bits as unsigned "
            'integers; weights(..., library="torch") keeps the dtype'
        )


def slabs(array: Array | LazyArray) -> Iterator[tuple[Box, Array]]:
    """Read an array a few megabytes at a time, in C order. Each part is C-contiguous.

    The bytes between a structured array's fields, which may be another view's, come as zeros.
    """
    if array.dtype.names and not array.dtype.hasobject and array.nbytes:
        record = as_lazy(array).with_fields()
        raw = LazyArray(record._replace(memory=Reached(record.memory, reaches_of(record))))
        yield from ((box, slab.view(array.dtype)) for box, slab in slabs(raw))
        return
    boxes = tiles(array.shape, max(PIECE // (array.dtype.itemsize or 1), 1))
    if not isinstance(array, LazyArray) or not _is_dense(array.record.layout):
        whole = np.asarray(array)
        yield from ((box, np.asarray(whole[box], whole.dtype, "C")) for box in boxes)
        return
    start = array.record.start
    for box in boxes:
        slab = np.empty(shape_of(box), array.dtype)
        if slab.nbytes:
            array.record.memory.read(start, address_of(slab), slab.nbytes)
        start += slab.nbytes
        yield box, slab


def chunks(array: Array | LazyArray) -> Iterator[memoryview]:
    """The bytes of an array in C order, a few megabytes at a time."""
    return (slab.reshape(-1).view(np.uint8).data for _, slab in slabs(array) if slab.nbytes)


def _is_dense(layout: Layout) -> bool:
    dense = Layout.dense(layout.dtype, layout.shape).strides
    return all(
        n == 1 or a == b for n, a, b in zip(layout.shape, layout.strides, dense, strict=True)
    )


def read_together(arrays: Sequence[LazyArray]) -> list[Array]:
    """Read some arrays. Those that overlap in the file share memory here too."""
    packing = Packing([array.record for array in arrays])
    blocks = allocate_each([payload.nbytes for payload in packing.payloads])
    for payload, block in enumerate(blocks):
        packing.fetch(payload, 0, address_of(block), block.nbytes)
    return [
        np.ndarray(layout.shape, array.dtype, blocks[payload], offset, layout.strides)
        for array, (payload, offset, layout) in zip(arrays, packing.views, strict=True)
    ]
