"""NumPy: its arrays, scalars and dtypes."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.library import KeyArray
from gpupickle.arrays.record import READ_ONLY, Record
from gpupickle.backends import numpy_random
from gpupickle.backends.python import NUMPY_BOOL
from gpupickle.format.strides import Array, dtype_name, numpy_dtype
from gpupickle.imports import dotted_name
from gpupickle.objects.recipes import Name
from gpupickle.objects.stubs import STATE, is_stub, make_stub
from gpupickle.registry import (
    BACKENDS,
    NAME_RULES,
    TYPE_RULES,
    Accessor,
    Part,
    Placeholder,
    PlainSave,
    ReplaceWith,
)
from gpupickle.unpickling.loop import raw_bytes
from gpupickle.unpickling.session import current_session

__all__ = ["numpy_random"]

# Save NumPy's arrays and scalars, by public names that hold from 1.22 to 2.x.

_VIEW = Name("numpy", "ndarray.view")
_TAKE = Name("numpy", "take")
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
        return NUMPY_BOOL if cls is np.bool_ else cls, (scalar.item(),)
    if dtype.kind in "SU":
        return cls, (scalar.item(),)
    return _TAKE, (np.array(scalar, ndmin=1), 0)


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


NAME_RULES.add("check_call", "numpy.ndarray.setflags")(
    lambda *args: len(args) == 2 and args[1] is False
)


# Load the arrays, scalars and dtypes of any NumPy's pickles, and check untrusted ones.

_CORE = "numpy._core" if hasattr(np, "_core") and np.__version__ >= "2" else "numpy.core"
_ALIGNED = 0x80  # among the flags of a structured dtype


@BACKENDS.add("resolve", "numpy")
def resolve(module: str, qualname: str) -> Any:
    """Find a name in `core` or `_core`, whichever this NumPy has."""
    package = ".".join(module.split(".")[:2])
    if package not in ("numpy.core", "numpy._core") or package == _CORE:
        return NotImplemented
    return current_session().names.find(_CORE + module[len(package) :], qualname)


@NAME_RULES.add("use", f"{_CORE}.multiarray.scalar")
def scalar(dtype: Any, data: Any) -> Any:
    if dtype.hasobject:
        return data[()] if dtype.names else data
    if not dtype.itemsize:
        return dtype.type()
    rows = from_buffer(raw_bytes(current_session(), data), dtype, -1, "C")  # which are writable
    return rows[0]


@NAME_RULES.add("use", f"{_CORE}.numeric._frombuffer")
def from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Array:
    """Make an array of protocol 5's buffer. Unlike NumPy's own, it is always writable."""
    flat = np.frombuffer(bytearray(data) if memoryview(data).readonly else data, dtype)
    if order == "K" and axes is not None:
        return flat.reshape(shape).transpose(axes)
    array: Array = flat.reshape(shape, order=order)
    return array


class _OfMissingClass(Placeholder):
    """An array of a subclass that is not to be had."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def finish(self, state: Any) -> Any:
        if type(state) is tuple and len(state) == 5 and isinstance(state[2], np.dtype):
            return as_subclass(array_from(state), self.args[0])
        stub = make_stub("numpy.core.multiarray", "_reconstruct")(*self.args)
        stub.__setstate__(state)
        return stub


@NAME_RULES.add("use", f"{_CORE}.multiarray._reconstruct")
def reconstruct(cls: Any, shape: Any, dtype: Any) -> Any:
    """Make an empty array, to be given its state."""
    if is_stub(cls):
        return _OfMissingClass(cls, shape, dtype)
    return np.ndarray.__new__(cls, (0,), "b")


def as_subclass(array: Array, cls: Any) -> Any:
    if cls in (np.ndarray, type(array)) or getattr(cls, "__name__", None) == "memmap":
        return array
    return (make_stub("numpy", "ndarray.view") if is_stub(cls) else _view)(array, cls)


@NAME_RULES.add("use", "numpy.random.__RandomState_ctor")
def random_state() -> Any:
    return current_session().names.find("numpy.random", "RandomState")()


@TYPE_RULES.add("repair", "numpy.ndarray")
@TYPE_RULES.add("check_state", "numpy.ndarray")
def repair_array(array: Array, state: Any) -> Any:
    """Check an array's state, which NumPy takes on trust, and decode Python 2's bytes."""
    session = current_session()
    if array.size:  # the flags of a torch Parameter that has loaded as its values
        return state if session.runs_code and len(state) > 3 else ReplaceWith(array)
    if type(state) is not tuple or not any(isinstance(part, np.dtype) for part in state[:3]):
        if session.runs_code:
            return state  # a subclass's own
        raise ValueError("this is not the state of an array")
    at = 0 if isinstance(state[1], np.dtype) else 1  # the oldest have no version
    shape, dtype, _, data = state[at : at + 4]
    count = len(data) if dtype.hasobject else len(data := raw_bytes(session, data))
    if count != math.prod(shape) * (dtype.hasobject or dtype.itemsize):
        raise ValueError(f"an array of shape {shape} and dtype {dtype} has {count} items of data")
    return (*state[: at + 3], data, *state[at + 4 :])


def array_from(state: Any) -> Array:
    """The array that has this state."""
    array = np.empty(0)
    array.__setstate__(repair_array(array, state))
    return array


@TYPE_RULES.add("check_state", "numpy.dtype")
def check_dtype(dtype: np.dtype[Any], state: Any) -> Any:
    """Make a new dtype of a state. Set as it is, a state could pass bytes off as pointers."""
    _, order, subarray, names, fields, size, _, flags, *extra = state
    made: Any = np.dtype(dtype.str[1:])
    metadata = extra[0] if extra else None
    if names is not None:
        formats, offsets = [fields[name][0] for name in names], [fields[name][1] for name in names]
        layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
        layout["titles"] = [(*fields[name], None)[2] for name in names]
        made = np.dtype(layout, align=bool(flags & _ALIGNED))  # type: ignore[call-overload]
        made = np.dtype((np.record, made)) if dtype.type is np.record else made
    elif subarray is not None:
        made = np.dtype(tuple(subarray))
    elif dtype.kind in "Mm":
        metadata, (unit, count, *_) = extra[0]
        unit = unit.decode() if isinstance(unit, bytes) else unit
        made = np.dtype(f"{dtype.kind}8" + ("" if unit == "generic" else f"[{count}{unit}]"))
    elif dtype.kind in "SUV" and dtype.type.__module__ == "numpy":
        made = np.dtype((dtype.type, size // 4 if dtype.kind == "U" else size))
    elif dtype.type.__module__ != "numpy":
        made, order = np.dtype(dtype.type), "="
    swapped = order == ("<" if sys.byteorder == "big" else ">") and not made.fields
    made = made.newbyteorder() if swapped else made
    return ReplaceWith(np.dtype(made, metadata=metadata) if metadata else made)


@NAME_RULES.add("use", "numpy._core._internal._convert_to_stringdtype_kwargs")
def string_dtype(coerce: Any, *missing_value: Any) -> Any:
    options = dict(zip(("coerce", "na_object"), (bool(coerce), *missing_value), strict=False))
    return np.dtypes.StringDType(**options)


NAME_RULES.add("use", "numpy.record")(np.record)
NAME_RULES.add("check_call", "numpy.record")(lambda *args: False)  # a call would allocate any size


@NAME_RULES.add("check_call", "numpy.ndarray")
def _is_empty(shape: Any = None, dtype: Any = None, *buffer: Any) -> bool:
    return not buffer and (shape == (0,) or (isinstance(dtype, np.dtype) and not dtype.itemsize))


NAME_RULES.add("check_call", "numpy.ma.core._mareconstruct")(lambda *args: args[2:3] == ((0,),))
NAME_RULES.add("check_call", "numpy.take")(
    lambda *args: len(args) == 2 and type(args[0]) in (np.ndarray, LazyArray)
)
NAME_RULES.add("check_call", "numpy.ndarray.view", "numpy.dtype")(
    lambda *args: not any(map(is_stub, args))
)
for _name in "ndarray", "dtype", "take":
    NAME_RULES.add("fallback", f"numpy.{_name}")(getattr(np, _name))


@NAME_RULES.add("fallback", "numpy.ndarray.view")
def _view(array: Any, kind: Any) -> Any:
    """View an array as another dtype or class. A lazy one stays so if its items keep their size."""
    if not isinstance(array, LazyArray):
        return np.ndarray.view(array, kind)
    if (
        isinstance(kind, np.dtype)
        and kind.itemsize == array.dtype.itemsize
        and not (kind.hasobject or kind.shape)
    ):
        return LazyArray(array.record, kind)
    return np.asarray(array).view(kind)


@BACKENDS.add("resolve", "ml_dtypes")
def resolve_extra_dtype(module: str, qualname: str) -> Any:
    """Find a dtype of ml_dtypes, which even a lazy load needs to read an array of one."""
    try:
        return numpy_dtype(qualname).type if module == "ml_dtypes" else NotImplemented
    except ValueError:
        return NotImplemented


# Read and write NumPy arrays as weights.

TYPE_RULES.add("accessor", dotted_name(LazyArray))(Accessor(np.asarray))


def _assign(array: Array, values: Array) -> None:
    np.copyto(array, values, casting="unsafe")


TYPE_RULES.add("accessor", "numpy.ndarray")(
    Accessor(
        get=np.array,
        assign=_assign,
        refusal=lambda array: None if array.flags.writeable else "is read-only",
    )
)


class _Mask:
    """The mask of a live masked array, which NumPy may keep as a single False."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape = array.shape


TYPE_RULES.add("accessor", dotted_name(_Mask))(
    Accessor(
        get=lambda mask: np.array(np.ma.getmaskarray(mask.array)),
        assign=lambda mask, values: setattr(mask.array, "mask", values),
        is_optional=True,
    )
)


@TYPE_RULES.add("parts", "numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray")
def name_mask(array: Any) -> Iterator[Part]:
    if not is_stub(array) and array.dtype != object:
        yield Part("mask", _Mask(array))


@TYPE_RULES.add("parts", "numpy.ma.core._mareconstruct")
def name_stored_masked(stub: Any) -> Iterator[Part]:
    _, shape, dtype, is_fortran, data, mask, _ = vars(stub)[STATE]
    yield Part("", _stored(shape, dtype, is_fortran, data))
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        yield Part("mask", _stored(shape, np.ma.make_mask_descr(dtype), is_fortran, mask))


@TYPE_RULES.add("parts", "numpy.core.multiarray._reconstruct")
def name_stored_subclass(stub: Any) -> Iterator[Part]:
    """Find an array's own state within a subclass's: alone, or with more before or after it."""
    state = vars(stub).get(STATE, tuple(vars(stub).values()))
    for each in (state, *state) if type(state) in (tuple, list) else ():
        items = each if type(each) in (tuple, list) else ()
        for at in range(1, len(items) - 2):
            if isinstance(items[at], np.dtype) and type(items[at - 1]) is tuple:
                yield Part("", _stored(*items[at - 1 : at + 3]))
                yield Part("state", state, not_a_weight=True)
                return
    yield Part("", state)


def _stored(shape: Any, dtype: Any, is_fortran: Any, data: Any) -> Any:
    """The array that a part of a pickled state describes. Objects stay in their list."""
    if type(data) is list or not isinstance(dtype, np.dtype):
        return data
    if type(data) is str:  # from Python 2, and decoded as one of these
        is_latin = len(data) == np.prod(shape) * dtype.itemsize
        data = data.encode("latin-1" if is_latin else "utf-8")
    return np.frombuffer(bytearray(data), dtype).reshape(shape, order="F" if is_fortran else "C")
