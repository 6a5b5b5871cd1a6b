"""Read cuDF's frames, series and indexes, and make pandas' of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupickle.backends.cudf.columns import Column, Header, filled, kind_of, read_column
from gpupickle.backends.rapids import Refusal
from gpupickle.format.strides import Array


class Table(NamedTuple):
    """A frame, a series or an index: some named columns, and for the first two, `rows`."""

    header: Header
    names: list[Any]
    columns: list[Column]
    rows: "Table | None" = None


def read_table(header: Header, frames: Iterator[Array]) -> Table:
    index = read_table(header["index"], frames) if "index" in header else None
    if "source_data" in header:  # a MultiIndex until 21.10
        return Table(header, header["names"], read_table(header["source_data"], frames).columns)
    if "columns" in header:
        if header.get("dtype-is-cudf-serialized"):  # the dtype of the names, which they show too
            for _ in range(header["column_label_dtype"]["frame_count"]):
                next(frames)
        names, headers = header["names" if "names" in header else "column_names"], header["columns"]
    else:  # a range, or until 21.12 any series or index
        names, only = [header["name"]], header.get("column") or header["index_column"]
        headers = [] if "start" in only else [only]
    return Table(header, list(names), [read_column(each, frames) for each in headers], index)


def to_pandas(table: Table, pd: Any) -> Any:
    kind, arrays = kind_of(table.header), [_array(column, pd) for column in table.columns]
    if table.rows is None:
        return _index(table, arrays, pd)
    index = to_pandas(table.rows, pd)
    if kind == "Series":
        (array,), (name,) = arrays, table.names
        return pd.Series(array, index, name=name)
    if kind != "DataFrame":
        raise Refusal(f"pandas has no {kind}")
    frame = pd.DataFrame(dict(enumerate(arrays)), index)
    frame.columns = _labels(table, pd)
    return frame


def _index(table: Table, arrays: list[Any], pd: Any) -> Any:
    if kind_of(table.header) == "MultiIndex":
        return pd.MultiIndex.from_arrays(arrays, names=table.names)
    (name,) = table.names
    if not arrays:
        return pd.RangeIndex(**table.header["index_column"], name=name)
    (array,), step = arrays, table.header.get("freq")
    if step is None:
        return pd.Index(array, name=name, tupleize_cols=False)
    return pd.DatetimeIndex(array, name=name, freq=step if type(step) is str else "infer")


def _labels(table: Table, pd: Any) -> Any:
    """The index of a frame's columns. Until 24.02 only tuples showed that it had levels."""
    header, names = table.header, table.names
    levels = header.get("column_level_names") or [None]
    are_tuples = bool(names) and all(type(name) is tuple for name in names)
    if are_tuples and header.get("column_multiindex", True):
        return pd.MultiIndex.from_tuples(names, names=levels if levels[1:] else None)
    if header.get("column_rangeindex") and names == list(range(len(names))):
        return pd.RangeIndex(len(names), name=levels[0])
    return pd.Index(names, name=levels[0], tupleize_cols=False)


def _array(column: Column, pd: Any) -> Any:
    """A column's values. Integers and booleans with nulls get pandas' dtypes that have those."""
    values, valid, dtype, categories, is_ordered = column
    if categories is not None:
        codes = np.where(valid, values, -1)
        return pd.Categorical.from_codes(codes, pd.Index(_array(categories, pd)), is_ordered)
    if hasattr(dtype, "tz"):
        return pd.DatetimeIndex(filled(column), tz="UTC").tz_convert(dtype.tz).array
    if values.dtype.kind in "biu" and not valid.all():
        masked = pd.arrays.BooleanArray if values.dtype.kind == "b" else pd.arrays.IntegerArray
        array = masked(values, ~valid)
    else:
        array = filled(column)
    return array if dtype is None else pd.array(array, dtype)
