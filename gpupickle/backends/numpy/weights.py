"""Read and write NumPy arrays as weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.format.strides import Array
from gpupickle.imports import dotted_name
from gpupickle.objects.stand_ins import STATE, is_stand_in
from gpupickle.registry import TYPE_RULES, Accessor, Part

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
    if not is_stand_in(array) and array.dtype != object:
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
