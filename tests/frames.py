"""pandas objects of every common kind."""

import datetime
import decimal

import numpy as np
import pandas as pd

OFFSETS = "D", "2h", "min", "s", "ms", "B", "W-TUE", "ME", "MS", "QE", "QS", "YE", "YS", "bh", "C"


def every_kind():
    days = pd.date_range("2024-03-30", periods=3)
    columns = {
        "int": [1, 2, 3],
        "float": np.float32([1, np.nan, 3]),
        "complex": [1j, 2, 3],
        "text": ["a", None, "c"],
        "string": pd.array(["a", None, "c"], "string"),
        "objects": [decimal.Decimal(1), {"a": pd.NA}, datetime.date(2024, 1, 1)],
        "category": pd.Categorical(["a", "b", "a"], ordered=True),
        "bins": pd.cut([1, 5, 9], 2),
        "days": days,
        "utc": days.tz_localize("UTC"),
        "zoned": days.tz_localize("Europe/Paris"),
        "fixed": days.tz_localize("+02:00"),
        "spans": days - days[0],
        "periods": days.to_period("M"),
        "intervals": pd.interval_range(0, 3),
        "sparse": pd.arrays.SparseArray([0, 0, 1.0], fill_value=0),
        "blocks": pd.arrays.SparseArray([0, 0, 1], kind="block"),
        **{name: pd.array([1, None, 0], name) for name in ("Int64", "UInt8", "Float32", "boolean")},
    }
    frame = pd.DataFrame(columns)
    frame.attrs["source"] = "a test"
    indexed = ("text", "category", "zoned", "spans", "periods", "intervals", "Int64")
    numbers = frame[["int", "float", "category"]]
    return [
        frame,
        frame.iloc[::2, ::3],
        pd.DataFrame(),
        pd.DataFrame(np.eye(3)),
        *(frame[name] for name in frame),
        *(numbers.set_index(frame[name]) for name in indexed),
        frame.set_index(["text", "days"]),
        numbers.groupby("category", observed=True).agg(["sum", "max"]),
        *(pd.Series(1, pd.date_range("2024", periods=2, freq=freq)) for freq in OFFSETS),
        pd.Series([days[0], days[1] - days[0], pd.Period("2024"), pd.Interval(0, 1), pd.NaT]),
        pd.Series([pd.Timestamp("2024", tz="Asia/Tokyo"), pd.DateOffset(months=1), frame.dtypes]),
    ]
