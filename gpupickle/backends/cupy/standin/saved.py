"""Load CuPy's objects as their stand-ins where those apply, and save them as CuPy's again."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.arrays.library import Library
from gpupickle.arrays.record import Record
from gpupickle.backends.cupy import arrays
from gpupickle.backends.cupy.standin.arrays import (
    SPARSE_PARTS,
    SparseMatrix,
    as_cupy,
    ndarray,
    sparse_class,
)
from gpupickle.backends.cupy.standin.devices import Device, stands_in
from gpupickle.backends.cupy.standin.memory import MemoryPool, PinnedMemoryPool
from gpupickle.backends.cupy.standin.modules import Kernel, PickledUfunc
from gpupickle.format.strides import Layout
from gpupickle.imports import dotted_name
from gpupickle.objects.recipes import DeviceValue, Name
from gpupickle.objects.stubs import is_stub
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES
from gpupickle.unpickling.names import REPLACED_NAMES
from gpupickle.unpickling.session import active_session, current_session

_SAVED_DEVICE = "cuda:0"
# The classes of kernels, and the helpers that they hold.
_KERNEL_PART = re.compile(
    r"cupy\._core\._(kernel|reduction|gufuncs|routines_logic|routines_linalg)\."
    r"|.*\._(\w+_error|try_fastcall_matmul)$"
)


class _StandInArrays(Library):
    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        return super().view(block, layout, offset, device).view(ndarray)


class _HostArrays(Library):
    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        return _until_redirected(super().view(block, layout, offset, device))


def _until_redirected(value: Any, stand_in: Callable[[Any], Any] = as_cupy) -> Any:
    """Return a value for the host, which gives way to its stand-in if the model's code needs it."""
    if session := active_session():
        session.need.offer("cupy", value, stand_in)
    return value


class _CuPy(arrays.CuPy):
    def for_device(self, device: str) -> Library:
        if device != "cpu":
            return self
        return _StandInArrays() if stands_in() else _HostArrays()


BACKENDS.add("library", "cupy")(_CuPy())
REPLACED_NAMES[ndarray] = Name("cupy", "ndarray")


@NAME_RULES.add("bind", "cupy.device")
def bind_device(on_host: str, device: str, extra: None) -> Any:
    value = Device() if stands_in() else arrays.bind_device(on_host, device, extra)
    return _until_redirected(value, Device) if type(value) is arrays.HostDevice else value


@NAME_RULES.add("bind", "cupy.sparse")
def bind_sparse(on_host: Any, device: str, name: str) -> Any:
    session = current_session()
    if session.placer.follow(device, "cupy") != "cpu" or is_stub(on_host):
        return arrays.bind_sparse(on_host, device, name)
    if stands_in():
        return session.names.allow_call(sparse_class(on_host))
    return (lambda *args: _until_redirected(on_host(*args))) if session.runs_code else on_host


@BACKENDS.add("resolve", "cupy")
def resolve_kernel(module: str, qualname: str) -> Any:
    """CuPy pickles a function such as `cupy.tanh` as it does any kernel: by its CUDA source."""
    if not _KERNEL_PART.match(f"{module}.{qualname}") or not stands_in():
        return NotImplemented
    return PickledUfunc if qualname in ("__pyx_unpickle_ufunc", "_GUFunc") else Kernel


@TYPE_RULES.add("reduce", dotted_name(ndarray))
def reduce_array(array: ndarray) -> Any:
    return Record.of(np.asarray(array), "cupy", _SAVED_DEVICE, array)


@TYPE_RULES.add("reduce", dotted_name(Device))
def reduce_device(device: Device) -> DeviceValue:
    return DeviceValue("cpu", "cupy.device", _SAVED_DEVICE)


@TYPE_RULES.add("reduce", dotted_name(SparseMatrix))
def reduce_sparse(matrix: Any) -> Any:
    state = {name: getattr(matrix, name) for name in SPARSE_PARTS if hasattr(matrix, name)}
    twin = type(type(matrix).__name__, (), {})()
    vars(twin).update(state, _shape=matrix.shape)
    return arrays.reduce_sparse(twin)


@TYPE_RULES.add("reduce", "cupy.cuda.memory.MemoryPool", dotted_name(MemoryPool))
def reduce_default_pool(pool: Any) -> Any:
    """Save the default pool, which scripts keep in a global, as that of whoever loads it."""
    if isinstance(pool, PinnedMemoryPool):
        return Name("cupy", "get_default_pinned_memory_pool")()
    if isinstance(pool, MemoryPool) or pool is sys.modules["cupy"].get_default_memory_pool():
        return Name("cupy", "get_default_memory_pool")()
    return NotImplemented
