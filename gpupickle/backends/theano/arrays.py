"""Theano's `CudaNdarray` and pygpu's `GpuArray`. They always load as NumPy's arrays.

Theano itself moves those to its GPU, if it has one, when it runs a function.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.library import Library
from gpupickle.arrays.record import Record
from gpupickle.format.strides import Array
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.walk import parts_of
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Accessor, Part
from gpupickle.unpickling.session import current_session

GPU_PACKAGES = ("theano.sandbox.cuda", "theano.sandbox.gpuarray", "theano.gpuarray")
DEVICE = "cuda:0"  # Theano's pickles do not say which


class Theano(Library):
    package = "theano"
    numpy_on_cpu = True


BACKENDS.add("library", "theano")(Theano())


@NAME_RULES.add(
    "use",
    "theano.sandbox.cuda.type.CudaNdarray_unpickler",
    *(f"{package}.type.GpuArray_unpickler" for package in GPU_PACKAGES[1:]),
)
def rebuild_array(host: Any, context: str | None = None) -> Any:
    return current_session().placer.array(host, "theano", DEVICE)


@TYPE_RULES.add("reduce", "pygpu.gpuarray.GpuArray")
def record_of(array: Any) -> Record:
    return Record.of(np.asarray(array), "theano", DEVICE, array)


def _assign(array: Any, values: Array) -> None:
    array.write(np.asarray(values, array.dtype, "C" if array.flags.c_contiguous else "F"))


TYPE_RULES.add("accessor", "pygpu.gpuarray.GpuArray")(Accessor(np.array, _assign))


@TYPE_RULES.add(
    "parts",
    "theano.compile.sharedvalue.SharedVariable",
    "theano.tensor.sharedvar.TensorSharedVariable",  # a stand-in has no bases, so each is listed
    "theano.tensor.sharedvar.ScalarSharedVariable",
    "theano.sandbox.cuda.var.CudaNdarraySharedVariable",
    *(f"{package}.type.GpuArraySharedVariable" for package in GPU_PACKAGES[1:]),
)
def name_shared(variable: Any) -> Iterator[Part]:
    """A shared variable goes by the name of its place, as if it were its value."""
    container = attributes_of(variable).get("container")
    yield from (
        part._replace(name="") for part in parts_of(attributes_of(container).get("storage"))
    )
    yield from (part._replace(not_a_weight=True) for part in parts_of(variable))
