"""Write many kinds of object with the installed pandas, each as a pickle with a description.

Usage: python make_pandas.py FOLDER
"""

import pickle
import sys
from datetime import datetime
from pathlib import Path

import pandas as pd

CASES = """
pd.DataFrame({"a": [1, 2], "b": [1.5, None], "c": ["x", None], "d": [True, False]}, index=[3, 7])
pd.DataFrame(np.eye(2))
pd.DataFrame()
pd.DataFrame({"t": days(), "z": days(tz="Europe/Paris"), "d": days() - days()[0]})
pd.DataFrame({"p": days().to_period("M"), "c": pd.cut([1, 2, 3], 2), "i": pd.interval_range(0, 3)})
pd.DataFrame({"i": pd.array([1, None], "Int64"), "s": pd.array(["a", None], "string")})
pd.DataFrame({"k": list("aab"), "j": [1, 2, 1], "v": [1.0, 2, 3]}).groupby(["k", "j"]).agg(["sum"])
pd.Series([1.0, 2.0], index=[0.5, 1.5], name="v")
pd.Series([1, 2], index=np.array([1, 2], "uint64"))
pd.Series(pd.Categorical(["b", "a", None], ["b", "a"], ordered=True))
pd.Series([True, None], dtype="boolean")
pd.Series([1.5, None], dtype="Float64")
pd.Series([0, 0, 1.5], dtype="Sparse[float]")
pd.Series(days())
pd.Series(days(tz="UTC"))
pd.Series(days() - days()[0])
pd.Series([1, 2, 3], index=days(tz="US/Eastern"))
pd.Series([1, 2, 3], index=days().to_period("D"))
pd.Series([pd.Timestamp("2020-01-02", tz="Asia/Tokyo"), pd.NaT, pd.NA, "a"])
pd.Index([1, 2], name="n")
pd.Index(["a", "b"])
pd.RangeIndex(1, 9, 2)
pd.CategoricalIndex([1, 2, 1])
pd.interval_range(0, 3, closed="left")
pd.timedelta_range("1h", periods=3, freq="2h")
pd.MultiIndex.from_product([days(), [1, 2]], names=["t", "n"])
days(freq="M")
days(freq="B")
days(freq="W-TUE")
days(freq="Q")
days(freq="15min")
days(freq="AS")
days().to_period("Q")
days().to_period("A")
days().to_period("H")
days().array
pd.array([1, 2], "int64")
pd.Timestamp("2020-01-02 03:04:05.000000006")
pd.Timestamp("2020-01-02 03:04", tz="Europe/Paris")
days(tz="UTC")[1]
pd.Series([eastern(1, 30, is_dst=False), eastern(1, 30, is_dst=True), 1])
pd.Timestamp("2020-01-02 03:04+05:30")
pd.Timedelta("1 day 2ns")
pd.Period("2020-03", "M")
pd.Period("2020", "A")
pd.Interval(1, 2)
pd.DateOffset(months=2)
pd.offsets.BusinessHour()
pd.offsets.CustomBusinessDay(holidays=["2020-01-02"])
pd.CategoricalDtype([1, 2])
pd.DatetimeTZDtype(tz="UTC")
pd.PeriodDtype("M")
pd.Series([1, 2, 3], index=days()).describe()
pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}).dtypes
"""


def days(**options):
    return pd.date_range("2020-03-28", periods=3, **options)


def eastern(*time, is_dst):
    """A time in the night when the clocks go back, as pytz tells the two apart."""
    zone = __import__("pytz").timezone("US/Eastern")
    return zone.localize(datetime(2020, 11, 1, *time), is_dst)


def described(obj):
    """What an object holds, in words that every release gives alike."""
    if isinstance(obj, pd.DataFrame):
        columns = [described(obj.iloc[:, n]) for n in range(obj.shape[1])]
        return [described(obj.columns), columns, str(obj.head(1).isna().values.tolist())]
    if isinstance(obj, pd.Series):
        return [str(obj.name), described(obj.index), described(obj.array)]
    if isinstance(obj, pd.Index):
        freq = getattr(obj, "freq", None)
        return [list(obj.names), list(map(described, obj)), freq and described(freq)]
    if isinstance(obj, pd.api.extensions.ExtensionArray):
        return [obj.dtype.kind, list(map(str, obj.take([*range(len(obj))])))]
    if isinstance(
        obj, pd.offsets.BaseOffset if hasattr(pd.offsets, "BaseOffset") else pd.DateOffset
    ):
        return str(pd.Timestamp("2020-01-01") + obj)
    if isinstance(obj, tuple):
        return list(map(str, obj))
    if isinstance(obj, pd.Timedelta):
        return obj.value
    return list(obj.categories) if isinstance(obj, pd.CategoricalDtype) else str(obj)


if __name__ == "__main__":
    written = {}
    for case in CASES.strip().splitlines():
        try:
            written[case] = pickle.dumps(eval(case), 4), repr(described(eval(case)))
        except (TypeError, ValueError) as error:  # this release lacks it
            print(f"left out {case}: {error!r}")
    Path(sys.argv[1], f"pandas-{pd.__version__}.pkl").write_bytes(pickle.dumps(written, 4))
