"""Theano's `CudaNdarray` and pygpu's `GpuArray`, which on the CPU are NumPy's arrays."""

from typing import Any

from gpupickle.libraries import Library
from gpupickle.registry import LIBRARIES, REPLACEMENTS
from gpupickle.session import current_session


class Theano(Library):
    package = "theano"
    numpy_on_cpu = True


LIBRARIES.builtin["theano"] = Theano()


@REPLACEMENTS.add(
    "theano.sandbox.cuda.type.CudaNdarray_unpickler",
    "theano.sandbox.gpuarray.type.GpuArray_unpickler",
    "theano.gpuarray.type.GpuArray_unpickler",
)
def rebuild_array(host: Any, context: str | None = None) -> Any:
    return current_session().array(host, "theano")
