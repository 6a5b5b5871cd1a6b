"""pandas: the objects that an earlier release saved.

`pandas.read_pickle` mends many of them, but in an unpickler of its own. Its table of moved names
is used here, and the rest of its work is done by these rules, with what it leaves undone.
"""

import datetime
import functools
import re
from typing import Any

from gpupickle.imports import exists, import_name, imported, is_importable
from gpupickle.registry import (
    BACKENDS,
    NAME_RULES,
    TYPE_RULES,
    Placeholder,
    ReplaceWith,
    Upgrade,
    Upgrades,
)
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import release

_DTYPES = "pandas.core.dtypes.dtypes"
_WRAPPED = "pandas.core.arrays.numpy_"
_RENAMED = {
    (_WRAPPED, "PandasArray"): (_WRAPPED, "NumpyExtensionArray"),
    (_WRAPPED, "PandasDtype"): (_DTYPES, "NumpyEADtype"),
    (_DTYPES, "PandasDtype"): (_DTYPES, "NumpyEADtype"),
}
_UNITS = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}  # from 2.2 on
_MAKES_TIMEDELTAS = "pandas.core.indexes.timedeltas", "_new_TimedeltaIndex"


class _PeriodDtype(Placeholder):
    """Makes a `PeriodDtype` of its frequency, which 1.0 kept in its state, however it is spelt."""

    def __new__(cls, *args: Any) -> Any:
        if not args:
            return super().__new__(cls)
        freq = args[0]
        if type(freq) is str and release(imported("pandas", "__version__")) >= (2, 2):
            freq = re.sub(r"(?<![A-Za-z])[AHTSLUN](?![A-Za-z])", lambda m: _UNITS[m[0]], freq)
        return imported("pandas", "PeriodDtype")(freq)

    def finish(self, state: Any) -> Any:
        return _PeriodDtype(state["freq"])


def _period_array(*args: Any) -> Any:
    """An array that awaits its state, which in 1.1 and 1.2 a compiled base class made."""
    cls = imported("pandas", "arrays.PeriodArray")
    return cls.__new__(cls)


def _index(cls: Any, parts: Any) -> Any:
    """The frequency of an index of durations was its array's, and only one function knows that."""
    if cls is imported("pandas", "TimedeltaIndex") and exists(*_MAKES_TIMEDELTAS):
        return import_name(*_MAKES_TIMEDELTAS)(cls, parts)
    return import_name("pandas.core.indexes.base", "_new_Index")(cls, parts)


def _block(values: Any, places: Any, ndim: int) -> Any:
    """In 1.3 a frame's periods were kept in one dimension."""
    shaped = import_name("pandas.core.internals.blocks", "ensure_block_shape")(values, ndim)
    return import_name("pandas._libs.internals", "_unpickle_block")(shaped, places, ndim)


_REPLACED = {
    ("pandas.core.internals.blocks", "new_block"): _block,
    (_DTYPES, "PeriodDtype"): _PeriodDtype,
    ("pandas._libs.tslibs.period", "__pyx_unpickle_PeriodMixin"): _period_array,
    ("pandas.core.indexes.base", "_new_Index"): _index,
}


@BACKENDS.add("resolve", "pandas")
def resolve(module: str, qualname: str) -> Any:
    """Find what takes the place of a class or function that has moved or changed."""
    names, name = current_session().names, (module, qualname)
    if not names.may_import(*name) or not names.can_import("pandas"):
        return NotImplemented
    if release(imported("pandas", "__version__")) < (1, 4):  # which needs none of this
        return NotImplemented
    moved = import_name("pandas.compat.pickle_compat", "_class_locations_map") | _RENAMED
    if name not in _REPLACED and name in moved and exists(*moved[name]):
        return import_name(*moved[name])
    return _REPLACED.get(name, NotImplemented)


def _timestamp(module: str, *args: Any) -> Any:
    """Until 1.3 the arguments were a value, a frequency and a zone, which would now be dropped."""
    if not (names := current_session().names).can_import("pandas"):
        return names.find(module, "Timestamp")(*args)  # a stub
    make = imported("pandas", "Timestamp")
    if len(args) == 3 and not isinstance(args[1], int):
        return make(args[0], tz=args[2])
    return make(*args)


for _module in "pandas", "pandas._libs.tslibs.timestamps":
    NAME_RULES.add("call", f"{_module}.Timestamp")(functools.partial(_timestamp, _module))


@TYPE_RULES.add("check_state", "functools.partial")
def allow_block_maker(partial: Any, state: Any) -> Any:
    """Let an untrusted file call the partial with which 1.3 made its blocks."""
    if state[0] is not _block:
        return state
    checked = functools.partial(_block, ndim=int(state[2]["ndim"]))
    return ReplaceWith(current_session().names.allow_call(checked))


def _offset(offset: Any, state: Any) -> Any:
    """Call the constructor, which works out an offset's calendar and the kind of its periods."""
    given = {name.lstrip("_"): value for name, value in state.items()}
    cls = type(offset)
    return ReplaceWith(cls(**{name: given[name] for name in cls._attributes if name in given}))


def _intervals(array: Any, state: Any) -> Any:
    """The ends were indexes at first, and the closed side has moved into the dtype."""
    parts = state[0] if type(state) is tuple else state
    if "_closed" not in parts:
        return state
    return ReplaceWith(type(array).from_arrays(parts["_left"], parts["_right"], parts["_closed"]))


_ROWS = [
    Upgrade("SingleConstructorOffset", "1.1", _offset),
    Upgrade("IntervalArray", "1.3", _intervals),
]
BACKENDS.add("upgrades", "pandas")(Upgrades(_ROWS, proven=("1.0", "3.1")))


# pytz, whose time zones pandas used until version 3, and which it no longer brings with it.


class _Offsets(dict[int, tuple[Any, datetime.timedelta]]):
    """By id: each zone that stands for one of pytz's, and the offset that it had been fixed at."""


def _zone(name: str, seconds: int | None = None, *rest: Any) -> Any:
    zone = import_name("zoneinfo", "ZoneInfo")
    if seconds is None:
        return zone(name)
    made = zone.no_cache(name)
    current_session().local(_Offsets)[id(made)] = made, datetime.timedelta(seconds=seconds)
    return made


def _datetime(*args: Any) -> Any:
    """Keep the instant of a time whose zone was pytz's, as in the hour that comes twice."""
    made = current_session().names.find("datetime", "datetime")(*args)
    offsets = current_session().local(_Offsets)
    if not args or id(args[-1]) not in offsets:
        return made
    _, offset = offsets[id(args[-1])]
    for each in made, made.replace(fold=1):
        if each.utcoffset() == offset:
            return each
    return made.replace(tzinfo=datetime.timezone(offset))


_ZONES = {
    "_p": _zone,
    "_UTC": lambda: datetime.timezone.utc,
    "FixedOffset": lambda minutes: datetime.timezone(datetime.timedelta(minutes=minutes)),
}


@BACKENDS.add("resolve", "pytz")
def resolve_zone(module: str, qualname: str) -> Any:
    """Without pytz, give the objects of pandas the standard library's zones."""
    names = current_session().names
    is_for_pandas = any(name.startswith("pandas") for name, _ in names.resolved)
    if not is_for_pandas or not names.may_import(module, qualname) or is_importable("pytz"):
        return NotImplemented
    NAME_RULES.add("call", "datetime.datetime")(_datetime)  # only such a program pays for it
    return _ZONES.get(qualname, NotImplemented)
