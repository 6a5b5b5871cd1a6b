"""Read and write NumPy arrays as weights."""

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.format.strides import Array
from gpupickle.imports import dotted_name
from gpupickle.registry import TYPE_RULES, Accessor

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
