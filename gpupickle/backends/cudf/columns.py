"""Read cuDF's columns: a header, and frames of bytes that are laid out as Arrow's are.

This needs only NumPy, so that `weights` can use it too.
"""

import decimal
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupickle.backends.rapids import Refusal
from gpupickle.format.strides import Array
from gpupickle.objects.stubs import ARGS, is_stub

Header = dict[str, Any]

# libcudf's numbers for the types that offsets and codes have.
_INTEGERS = dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"), start=1))
_DECIMAL_BYTES = {"Decimal32Dtype": 4, "Decimal64Dtype": 8, "Decimal128Dtype": 16}
_EXACT = decimal.Context(prec=decimal.MAX_PREC)


class Column(NamedTuple):
    """Values, of which those that are not `valid` mean nothing."""

    values: Array  # for categories, their codes; for times in a zone, in UTC
    valid: Array
    dtype: Any = None  # pandas' own, if the column had one
    categories: "Column | None" = None
    is_ordered: bool = False


class _Stored(NamedTuple):
    """A column's buffers, before its dtype gives them a meaning."""

    header: Header
    data: Array | None
    mask: Array | None
    children: list["_Stored"]
    dtype: Any  # NumPy's, pandas', or the header of cuDF's own; None where only a parent knows
    categories: Column | None

    @property
    def start(self) -> int:
        return int(self.header.get("offset", 0))


def kind_of(header: Header) -> str:
    """The name of the class that a header is for."""
    if "type-serialized" in header:
        return str(header["type-serialized"].__name__)
    return str(header.get("type-serialized-name", ""))


def read_column(header: Header, frames: Iterator[Array]) -> Column:
    """Read a column, and take its frames from the iterator."""
    stored = _stored(header, frames)
    return _decoded(stored, stored.dtype)


def _stored(header: Header, frames: Iterator[Array]) -> _Stored:
    dtype, categories = header.get("dtype"), None
    if type(dtype) is tuple:  # a decimal's header, and its frames
        dtype = dtype[0]
    if type(dtype) is dict and "categories" in dtype:
        categories = read_categories(dtype, frames)
    header = header.get("plc_column", header)  # from 26.02
    if "data_frames_count" in header:  # categories until 22.06, whose data is a column
        children = [_stored(header["data"], frames)]
        mask = next(frames) if "mask" in header else None
        return _Stored(header, None, mask, children, dtype, categories)
    data = next(frames) if "data" in header else None
    mask = next(frames) if "mask" in header else None
    children = [_stored(child, frames) for child in header.get("subheaders", ())]
    if header.get("null_count") and "plc_type" not in header:  # until 22.06 the mask came last
        mask = next(frames)
    if dtype is None and kind_of(header) == "StringColumn":
        dtype = "O"
    return _Stored(header, data, mask, children, dtype, categories)


def read_categories(dtype: Header, frames: Iterator[Array]) -> Column:
    """Read the categories of a dtype, which are an index or a column."""
    header = dtype["categories"]
    if "start" in (ends := header.get("index_column", ())):
        values = np.arange(ends["start"], ends["stop"], ends.get("step", 1))
        return Column(values, np.ones(len(values), bool))
    (header,) = header.get("columns") or [header.get("index_column", header)]
    return read_column(header, frames)


def _decoded(stored: _Stored, dtype: Any) -> Column:
    if stored.categories is not None:
        codes = _integers(stored if stored.data is not None else stored.children[0])
        valid = _valid(stored, len(codes))
        if not ((codes[valid] >= 0) & (codes[valid] < len(stored.categories.values))).all():
            raise Refusal("a column has codes that are not among its categories")
        return Column(codes, valid, None, stored.categories, bool(dtype["ordered"]))
    if type(dtype) is dict:
        values, own = _objects(stored, dtype), None
    else:
        plain, own = _numpy_dtype(dtype)
        values = _texts(stored) if plain.kind in "OU" else _numbers(stored, plain)
    return Column(values, _valid(stored, len(values)), own)


def _numpy_dtype(dtype: Any) -> tuple[np.dtype[Any], Any]:
    """The dtype of a column's values, and the dtype of pandas that it stands for, if any."""
    if isinstance(dtype, str | np.dtype | type) and not is_stub(dtype):
        return np.dtype(dtype), None
    if is_stub(dtype):
        raise Refusal(f"a column has the dtype {type(dtype).__name__}, which is not to be had")
    if hasattr(dtype, "tz"):
        return dtype.base, dtype
    return np.dtype(getattr(dtype, "numpy_dtype", dtype.type)), dtype


def _numbers(stored: _Stored, dtype: np.dtype[Any]) -> Array:
    """A copy of a column's data. Until 22.06 only its buffer says how long it is."""
    data = b"" if stored.data is None else stored.data
    size = stored.header.get("size", len(data) // dtype.itemsize)
    values = np.frombuffer(data, dtype, size, stored.start * dtype.itemsize if size else 0)
    return values.view(np.uint8) != 0 if dtype.kind == "b" else values.copy()


def _integers(stored: _Stored) -> Array:
    """Offsets or codes, whose dtype is not that of the column which they belong to."""
    dtype = stored.header.get("codes_dtype", stored.dtype)
    if "plc_type" in stored.header:
        number = vars(stored.header["plc_type"])[ARGS][0]
        dtype = _INTEGERS[vars(number)[ARGS][0] if is_stub(number) else number]
    return _numbers(stored, np.dtype(dtype)).astype(np.int64)


def _valid(stored: _Stored, size: int) -> Array:
    if stored.mask is None or not (size and len(stored.mask)):
        return np.ones(size, bool)
    bits = np.unpackbits(stored.mask, bitorder="little")[stored.start :][:size]
    return bits.reshape(size).astype(bool)


def _spans(stored: _Stored, total: int) -> list[tuple[int, int]]:
    """Where each row of a column of texts or of lists begins and ends."""
    size = stored.header["size"]
    if not size or (not stored.children and not _valid(stored, size).any()):
        return [(0, 0)] * size
    offsets = _integers(stored.children[0])[stored.start :][: size + 1].reshape(size + 1)
    if offsets[0] < 0 or offsets[-1] > total or (np.diff(offsets) < 0).any():
        raise Refusal("a column has offsets that lie outside its data")
    return list(itertools.pairwise(offsets.tolist()))


def _texts(stored: _Stored) -> Array:
    """Until 24.02 the characters are a second child, and since then the column's own data."""
    data = stored.children[1].data if len(stored.children) > 1 else stored.data
    text = b"" if data is None else data.tobytes()
    return _array_of([text[start:end].decode() for start, end in _spans(stored, len(text))])


def _objects(stored: _Stored, dtype: Header) -> Array:
    """The values of one of cuDF's own dtypes, as the Python objects that its `to_pandas` gives."""
    if "element-type" in dtype:
        child = stored.children[1]
        items = _items(child, dtype["element-type"] if child.dtype is None else child.dtype)
        return _array_of([items[start:end] for start, end in _spans(stored, len(items))])
    if "scale" not in dtype:
        raise Refusal(f"a column has the dtype {kind_of(dtype)}, which is not converted")
    raw = _numbers(stored, np.dtype(f"V{_DECIMAL_BYTES[kind_of(dtype) or 'Decimal64Dtype']}"))
    whole = (int.from_bytes(each, "little", signed=True) for each in raw.tolist())
    return _array_of([decimal.Decimal(each).scaleb(-dtype["scale"], _EXACT) for each in whole])


def _items(stored: _Stored, dtype: Any) -> list[Any]:
    values, valid, _, categories, _ = _decoded(stored, dtype)
    if categories is not None:
        raise Refusal("a column has lists of categories, which are not converted")
    items = list(values) if values.dtype.kind in "mM" else values.tolist()
    return [item if is_valid else None for item, is_valid in zip(items, valid, strict=True)]


def _array_of(items: list[Any]) -> Array:
    array = np.empty(len(items), object)
    for at, item in enumerate(items):  # one at a time, or lists would become a second axis
        array[at] = item
    return array


def filled(column: Column) -> Array:
    """The values in one array, with NaN, NaT or None for a null."""
    values, valid = column.values, column.valid
    if column.categories is not None:
        values = np.zeros(len(valid), (names := column.categories.values).dtype)
        values[valid] = names[column.values[valid]]
    if valid.all():
        return values
    values = values.astype(np.float64 if values.dtype.kind in "biu" else values.dtype)
    values[~valid] = {"O": None, "f": np.nan}.get(values.dtype.kind, "NaT")
    return values
