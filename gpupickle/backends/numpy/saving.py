"""Save NumPy's arrays and scalars, by public names that hold from 1.22 to 2.x."""

from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.library import KeyArray
from gpupickle.arrays.record import READ_ONLY, Record
from gpupickle.format.strides import Array, dtype_name, numpy_dtype
from gpupickle.imports import dotted_name
from gpupickle.objects.recipes import Name
from gpupickle.registry import NAME_RULES, TYPE_RULES, PlainSave

_VIEW = Name("numpy", "ndarray.view")
_TAKE = Name("numpy", "take")
_BOOL = Name("numpy", "bool_")  # NumPy 2 calls it `bool`, which NumPy 1 does not know
_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__setstate__")


@TYPE_RULES.add("reduce", "numpy.ndarray")
def reduce_array(array: Array) -> Any:
    cls = type(array)
    if cls is not np.ndarray and any(
        getattr(cls, name) is not getattr(np.ndarray, name) for name in _PICKLING_METHODS
    ):
        return NotImplemented
    cls = np.ndarray if cls in {np.memmap, KeyArray} else cls
    if array.dtype.hasobject or array.dtype.kind == "T":  # pointers, not values
        empty = np.ndarray, ((0,), "b")
        make = empty if cls is np.ndarray else (_VIEW, (Name("numpy", "ndarray")(*empty[1]), cls))
        return *make, np.ndarray.__reduce__(array)[2]
    if cls is not np.ndarray:
        return _VIEW, (np.asarray(array), cls)
    if not array.dtype.itemsize:
        return np.ndarray, (array.shape, array.dtype)
    return _typed(Record.of(array, "numpy", "cpu", array), array.dtype)


@TYPE_RULES.add("reduce", dotted_name(LazyArray))
def reduce_lazy(array: LazyArray) -> Any:
    return _typed(array.with_fields(), array.dtype)


def _typed(record: Record, dtype: np.dtype[Any]) -> Any:
    if numpy_dtype(record.layout.dtype) == dtype and not dtype.metadata:
        return record
    return _VIEW, (record, dtype)  # such as a structured one, which a name cannot describe


@TYPE_RULES.add("reduce", "numpy.generic")
def reduce_scalar(scalar: Any) -> Any:
    cls, dtype = type(scalar), scalar.dtype
    if cls is not dtype.type or dtype.hasobject:
        return NotImplemented
    if cls.__module__ == "numpy" and dtype_name(dtype)[0] not in "<>|" and scalar == scalar:
        return _BOOL if cls is np.bool_ else cls, (scalar.item(),)
    if dtype.kind in "SU":
        return cls, (scalar.item(),)
    return _TAKE, (np.array(scalar, ndmin=1), 0)


@TYPE_RULES.add("reduce", "builtins.type")
def reduce_type(cls: type) -> Any:
    return _BOOL if cls is np.bool_ else NotImplemented


@TYPE_RULES.add("reduce", "numpy.random.mtrand.RandomState", "numpy.random._mtrand.RandomState")
def reduce_random_state(random: Any) -> Any:
    """Save a `RandomState` by public names. Its own pickles differ between versions."""
    state = random.get_state(legacy=False)
    if type(random) is not np.random.RandomState or state["bit_generator"] != "MT19937":
        return NotImplemented
    return Name("numpy.random", "RandomState"), (), state


@TYPE_RULES.add("reduce_plainly", "numpy.ndarray", "numpy.generic")
def reduce_plainly(array: Any, save: PlainSave) -> Any:
    return array.__reduce_ex__(save.protocol)


@NAME_RULES.add("use", "numpy.ndarray.setflags")
def set_flags(array: Array | LazyArray, *flags: Any) -> None:
    """Make an array read-only, as a graph of ours does. A lazy one is saved again so."""
    if isinstance(array, LazyArray):
        array.record = array.record._replace(array=READ_ONLY)
    else:
        np.ndarray.setflags(array, *flags)


NAME_RULES.add("guard", "numpy.ndarray.setflags")(lambda *args: len(args) == 2 and args[1] is False)
