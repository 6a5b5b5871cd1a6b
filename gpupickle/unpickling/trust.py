"""What one safe load may import: the allow-list, and what its caller adds."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gpupickle.errors import OptionError, UnsafeError, require
from gpupickle.imports import imported, name_of_code
from gpupickle.registry import NAME_RULES
from gpupickle.unpickling import allowed
from gpupickle.unpickling.allowed import ALLOWED, FullName


class Trust:
    """The names that one load accepts, and those that it has refused."""

    def __init__(self, trusted: Collection[Any]) -> None:
        self._objects: dict[FullName, Any] = {}  # the classes and functions given as themselves
        self.refused: dict[str, str] = {}  # each name that was not allowed, and a remark
        self._names: set[FullName] = set()
        self._dotted: set[str] = set()
        if isinstance(trusted, str) or not isinstance(trusted, Collection):
            raise _bad(trusted)
        for entry in trusted:
            self._add(entry)

    def _add(self, entry: Any) -> None:
        if not isinstance(entry, str):
            if name_of_code(entry) is None:
                raise _bad(entry)
            self._objects[entry.__module__, entry.__qualname__] = entry
        elif entry in PRESETS:
            require(entry, f"the {entry!r} preset", {"sklearn": "scikit-learn"}.get(entry))
            self._names.update(PRESETS[entry]())
        elif "." in entry and "*" not in entry:
            self._dotted.add(entry)
        else:
            raise _bad(entry)

    def allows(self, module: str, qualname: str) -> bool:
        name = module, qualname
        is_listed = name in ALLOWED or name in self._names or ".".join(name) in self._dotted
        return is_listed or self.given(module, qualname) is not None

    def given(self, module: str, qualname: str) -> Any:
        """The class or function of this name that the caller gave, or None."""
        ours = ("gpupickle", qualname) if module.startswith("gpupickle.") else None  # as 0.1.0 did
        return self._objects.get((module, qualname), ours and self._objects.get(ours))

    def error(self) -> UnsafeError:
        names = sorted(self.refused)
        lines = [
            f"    {name!a}," + (f"  # {self.refused[name]}" if self.refused[name] else "")
            for name in names
        ]
        presets = [preset for preset in PRESETS if any(n.startswith(f"{preset}.") for n in names)]
        hints = [f"\nThe preset {p!r} in that list allows stock {p} classes." for p in presets]
        return UnsafeError(
            "safe mode does not allow these names. Any of them could run code, so add only "
            "those that you know and trust:\ntrusted=[\n" + "\n".join(lines) + "\n]"
            + "".join(hints),
            names=names,
        )  # fmt: skip


def _bad(entry: Any) -> OptionError:
    return OptionError(
        "trusted must be a list of classes, functions, exact dotted names and the presets "
        f"{', '.join(map(repr, PRESETS))}; {entry!r} will not do"
    )


# The names that pandas' pickles contain, and checks for those that would call or index blindly.

_INTEGERS = " ".join(f"{kind}{bits}Dtype" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64))
# By their modules under `pandas`. From version 3 on, they are pickled by their public names.
_CLASSES = {
    "core.frame": "DataFrame",
    "core.series": "Series",
    "core.indexes.base": "Index",
    "core.indexes.category": "CategoricalIndex",
    "core.indexes.datetimes": "DatetimeIndex",
    "core.indexes.interval": "IntervalIndex",
    "core.indexes.multi": "MultiIndex",
    "core.indexes.period": "PeriodIndex",
    "core.indexes.range": "RangeIndex",
    "core.indexes.timedeltas": "TimedeltaIndex",
    "core.arrays.arrow.array": "ArrowExtensionArray",
    "core.arrays.boolean": "BooleanArray BooleanDtype",
    "core.arrays.categorical": "Categorical",
    "core.arrays.datetimes": "DatetimeArray",
    "core.arrays.floating": "FloatingArray Float32Dtype Float64Dtype",
    "core.arrays.integer": f"IntegerArray {_INTEGERS}",
    "core.arrays.interval": "IntervalArray",
    "core.arrays.numpy_": "NumpyExtensionArray",
    "core.arrays.period": "PeriodArray",
    "core.arrays.sparse.array": "SparseArray",
    "core.arrays.string_": "StringArray StringDtype",
    "core.arrays.string_arrow": "ArrowStringArray",
    "core.arrays.timedeltas": "TimedeltaArray",
    "core.dtypes.dtypes": """ArrowDtype CategoricalDtype DatetimeTZDtype IntervalDtype PeriodDtype
        SparseDtype""",
    "_libs.interval": "Interval",
    "_libs.missing": "NA",
    "_libs.tslibs.offsets": "DateOffset",
    "_libs.tslibs.period": "Period",
}
_INDEX_MAKERS = {
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.indexes.interval": "_new_IntervalIndex",
    "pandas.core.indexes.timedeltas": "_new_TimedeltaIndex",
}
_OFFSETS = """Nano Micro Milli Second Minute Hour Day Week WeekOfMonth
    LastWeekOfMonth SemiMonthBegin SemiMonthEnd MonthBegin MonthEnd QuarterBegin QuarterEnd
    HalfYearBegin HalfYearEnd YearBegin YearEnd BusinessHour BusinessDay BusinessMonthBegin
    BusinessMonthEnd BQuarterBegin BQuarterEnd BHalfYearBegin BHalfYearEnd BYearBegin BYearEnd
    CustomBusinessHour CustomBusinessDay CustomBusinessMonthBegin CustomBusinessMonthEnd
    Easter FY5253 FY5253Quarter"""
_PARTS = {
    **_INDEX_MAKERS,
    "pandas.core.internals.managers": "BlockManager SingleBlockManager",
    "pandas.core.indexes.frozen": "FrozenList",
    "pandas.api.typing": "FrozenList",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.interval": "__pyx_unpickle_IntervalMixin",
    "pandas._libs.sparse": "BlockIndex IntIndex",
    "pandas._libs.tslibs.nattype": "_nat_unpickle __nat_unpickle",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle Timedelta",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp Timestamp",
    "pandas._libs.tslibs.offsets": _OFFSETS,
    # For the files of earlier releases.
    "pandas.tseries.offsets": f"{_OFFSETS} DateOffset",
    "pandas.core.arrays.numpy_": "PandasArray PandasDtype",
    "pandas.core.arrays.sparse.dtype": "SparseDtype",
    "pandas.core.dtypes.dtypes": "PandasDtype NumpyEADtype",
    "pandas.core.indexes.numeric": "Int64Index UInt64Index Float64Index",
    "pandas.core.internals.blocks": "new_block",
    "pandas._libs.tslibs.period": "__pyx_unpickle_PeriodMixin",
    "dateutil.relativedelta": "relativedelta",
    "dateutil.tz.tz": "tzutc tzoffset tzfile _ttinfo",
    "pytz": "_UTC _p FixedOffset",
    "zoneinfo": "ZoneInfo ZoneInfo._unpickle",
    "pyarrow.lib": """_restore_array py_buffer type_for_alias timestamp decimal128 dictionary field
        list_ large_list struct""",
}


def _pandas_names() -> Iterator[tuple[str, str]]:
    for module, row in _CLASSES.items():
        for name in row.split():
            yield f"pandas.{module}", name
            yield "pandas.arrays" if name.endswith("Array") else "pandas", name
    yield from ((module, name) for module, row in _PARTS.items() for name in row.split())


@NAME_RULES.add("check_call", *map(".".join, _INDEX_MAKERS.items()))
def _makes_an_index(cls: Any = None, *rest: Any) -> bool:
    """These functions would make an instance of any class, past that class's own check."""
    return isinstance(cls, type) and issubclass(cls, imported("pandas", "Index"))


@NAME_RULES.add("check_call", "pandas.core.internals.managers.BlockManager")
def _has_each_column_once(blocks: Any = (), axes: Any = ((),), *rest: Any) -> bool:
    """pandas writes to these places in a table without checking them."""
    count = len(axes[0])
    places = [block.mgr_locs for block in blocks if hasattr(block, "mgr_locs")]
    if rest or sum(map(len, places)) != count:
        return False
    found = np.concatenate([np.empty(0, int), *(each.as_array for each in places)])
    return np.array_equal(np.sort(found), np.arange(count))


@NAME_RULES.add("check_call", "pandas._libs.tslibs.timestamps.Timestamp")
def _names_no_zone(*args: Any) -> bool:
    """A zone that is given as text can be the path of any file."""
    return not any(isinstance(arg, str) for arg in args)


@NAME_RULES.add("check_call", "dateutil.tz.tz.tzfile")
def _opens_no_file(file: Any = None, *rest: Any) -> bool:
    return file is None


@NAME_RULES.add("check_call", "pyarrow.lib._restore_array")
def _is_within_its_buffers(*args: Any) -> bool:
    """Arrow takes a pickled array's length and offsets on trust."""
    try:
        _arrow_array(*args).validate(full=True)
    except (ValueError, TypeError, IndexError, OverflowError, NotImplementedError):
        return False
    return True


def _arrow_array(parts: tuple[Any, ...]) -> Any:
    """Make an array by the public functions, which check the number of its buffers."""
    kind, length, nulls, offset, buffers, children, dictionary = parts
    if dictionary is not None:
        make = imported("pyarrow", "DictionaryArray.from_buffers")
        return make(kind, length, buffers, _arrow_array(dictionary), nulls, offset)
    make = imported("pyarrow", "Array.from_buffers")
    return make(kind, length, buffers, nulls, offset, list(map(_arrow_array, children)))


PRESETS = {"pandas": _pandas_names, **allowed.PRESETS}
