"""CuPy's arrays, which on the CPU are NumPy's, and its devices."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.arrays.library import Library, OutOfMemoryError, has_peers, is_host
from gpupickle.arrays.memory import Memory
from gpupickle.arrays.pinned import PORTABLE, is_pinned
from gpupickle.arrays.record import Record
from gpupickle.errors import SaveError
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, Layout, numpy_dtype
from gpupickle.format.workers import in_own_thread
from gpupickle.imports import import_real, is_importable
from gpupickle.objects.recipes import DeviceValue, Name, remembered
from gpupickle.objects.stubs import construct, is_stub
from gpupickle.registry import (
    BACKENDS,
    NAME_RULES,
    TYPE_RULES,
    Accessor,
    Placeholder,
    present_devices,
)
from gpupickle.unpickling.session import active_session, current_session, running_or_new

ARRAY_FUNCTIONS = (
    "cupy._core.core.array",
    "cupy.core.core.array",
    "cupy._creation.from_data.array",
    "cupy.creation.from_data.array",
)
_ARRAY_CLASSES = ("cupy.ndarray", "cupy._core.core.ndarray")


def _cupy() -> Any:
    return import_real("cupy")


def on_device(device: str) -> Any:
    return _cupy().cuda.Device(int(device.partition(":")[2]))


def _selected(device: str) -> contextlib.AbstractContextManager[Any]:
    """Select a device for a block, or in a thread of our own for good.

    Such a thread begins on the first GPU. Going back there would start a context on it.
    """
    if in_own_thread():
        return contextlib.nullcontext(on_device(device).use())
    selected: contextlib.AbstractContextManager[Any] = on_device(device)
    return selected


def _synchronize(device: str) -> None:
    with _selected(device):
        (_cupy().cuda.get_current_stream() if has_peers() else on_device(device)).synchronize()


@dataclasses.dataclass(frozen=True)
class _DeviceMemory(Memory):
    device: str
    can_pin = True

    def synchronize(self) -> None:
        _synchronize(self.device)

    def read(self, start: int, address: int, nbytes: int) -> None:
        cuda = _cupy().cuda
        with _selected(self.device):
            if is_pinned(address):
                cuda.runtime.memcpy(address, start, nbytes, cuda.runtime.memcpyDefault)
                return
            stage = cuda.alloc_pinned_memory(PIECE)  # from a pool, so each is used again
            cuda.runtime.memcpy(stage.ptr, start, nbytes, cuda.runtime.memcpyDefault)
            ctypes.memmove(address, stage.ptr, nbytes)

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        def call(function: Any, *arguments: int) -> None:
            with _selected(self.device):
                function(*arguments)

        call(_cupy().cuda.runtime.hostRegister, address, nbytes, PORTABLE)
        return functools.partial(call, _cupy().cuda.runtime.hostUnregister, address)


class CuPy(Library):
    """A block is a memory pointer."""

    package = "cupy"
    numpy_on_cpu = True

    def __init__(self) -> None:
        self._used: set[str] = set()  # selecting any other GPU would start a context there

    def devices(self) -> list[str]:
        if not is_importable("cupy"):
            return []
        try:
            return [f"cuda:{index}" for index in range(_cupy().cuda.runtime.getDeviceCount())]
        except RuntimeError:  # no driver, or no device
            return []

    def streams_to(self, device: str) -> bool:
        return True

    def empty(self, nbytes: int, device: str) -> Any:
        self._used.add(device)
        try:
            with on_device(device):
                return _cupy().cuda.alloc(nbytes)
        except MemoryError as error:
            raise OutOfMemoryError.on(device, nbytes) from error

    def write(self, block: Any, start: int, address: int, nbytes: int) -> None:
        cuda = _cupy().cuda
        with _selected(f"cuda:{block.device_id}"):
            stage = cuda.alloc_pinned_memory(PIECE)
            for done in range(0, nbytes, PIECE):
                size = min(PIECE, nbytes - done)
                ctypes.memmove(stage.ptr, address + done, size)
                target = block.ptr + start + done
                cuda.runtime.memcpy(target, stage.ptr, size, cuda.runtime.memcpyDefault)

    def split(self, block: Any, sizes: list[int], device: str) -> list[Any]:
        parts = [self.empty(nbytes, device) for nbytes in sizes]
        starts = itertools.accumulate(sizes, initial=0)
        with on_device(device):
            for part, start, nbytes in zip(parts, starts, sizes, strict=False):
                part.copy_from_device_async(block + start, nbytes)
        return parts

    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        dtype = numpy_dtype(layout.dtype)
        with on_device(device):
            if 0 in layout.shape:
                return _cupy().empty(layout.shape, dtype)
            return _cupy().ndarray(layout.shape, dtype, block + offset, layout.strides)

    def synchronize(self, device: str) -> None:
        _synchronize(device)

    def release(self) -> None:
        for device in self._used.copy():
            with on_device(device):
                _cupy().get_default_memory_pool().free_all_blocks()


BACKENDS.add("library", "cupy")(CuPy())

# Arrays


@TYPE_RULES.add("reduce", *_ARRAY_CLASSES)
def record_of(array: Any) -> Record:
    device = f"cuda:{max(array.device.id, 0)}"
    return Record(Layout.of(array), "cupy", device, _DeviceMemory(device), array.data.ptr, array)


@NAME_RULES.add("use", *ARRAY_FUNCTIONS)
def rebuild_array(values: Any, *args: Any, **options: Any) -> Any:
    """Place a pickled array. A model may also keep `cupy.array` as a value, and call it later."""
    if (session := active_session()) is None:
        return (_cupy() if present_devices(["cupy"]) else np).array(values, *args, **options)
    if args or options:
        raise TypeError("during a load, cupy.array takes only a NumPy array")
    return session.placer.array(values, "cupy")


def _assign(array: Any, values: Array) -> None:
    with array.device:
        if array.flags.c_contiguous or array.flags.f_contiguous:
            array.set(np.asarray(values, array.dtype, "C" if array.flags.c_contiguous else "F"))
        else:
            array[...] = _cupy().asarray(values.astype(array.dtype))


TYPE_RULES.add("accessor", *_ARRAY_CLASSES)(
    Accessor(lambda array: record_of(array).to_numpy(), _assign)
)

# Devices


class HostDevice(str):
    """What a `cupy.cuda.Device` becomes on the CPU: "cpu", but still good for ``with``."""

    id = -1

    def __enter__(self) -> "HostDevice":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def use(self) -> "HostDevice":
        return self

    def synchronize(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("cpu",)


@TYPE_RULES.add("as_device_value", "cupy.cuda.device.Device")
def reduce_device(device: Any) -> DeviceValue:
    return DeviceValue("cpu", "cupy.device", f"cuda:{device.id}")


@TYPE_RULES.add("reduce", "cupy.cuda.stream._BaseStream", "cupy.cuda.stream.Event")
def refuse_handle(handle: Any) -> Any:
    """Refuse a stream or an event. CuPy would pickle its address, for another process to free."""
    raise SaveError(
        "it is a CUDA handle, which means nothing in another process. "
        "Leave it out with __getstate__ or portable_exclude"
    )


@NAME_RULES.add("bind", "cupy.device")
def bind_device(on_host: str, device: str, extra: None) -> Any:
    target = current_session().placer.follow(device, "cupy")
    return HostDevice(on_host) if is_host(target) else on_device(target)


@NAME_RULES.add("use", "cupy.cuda.device.Device")
class _PickledDevice(Placeholder):
    def finish(self, state: Any) -> Any:
        index = next(field for field in state if type(field) is int)
        return current_session().placer.bind(DeviceValue("cpu", "cupy.device", f"cuda:{index}"))


@NAME_RULES.add("use", "cupy.cuda.device.__pyx_unpickle_Device")
def rebuild_device(cls: Any, checksum: int, state: Any) -> Any:
    return _PickledDevice() if state is None else _PickledDevice().finish(state)


# What `portable()` changes in CuPy.


@BACKENDS.add("patch", "cupy")
def patch(patcher: Any) -> None:
    def rebuild(original: Any, host: Any, *args: Any, **options: Any) -> Any:
        """Only unpicklers look the function up here: CuPy's own code has it from elsewhere."""
        if args or options or not isinstance(host, np.ndarray):
            return original(host, *args, **options)
        with running_or_new() as session:
            return session.placer.array(host, "cupy")

    cupy = import_real("cupy")
    patcher.wrap(sys.modules["cupy._core.core"], "array", rebuild)
    patcher.reduce(cupy.ndarray, _reduce_array)
    patcher.reduce(cupy.cuda.device.Device, lambda device: remembered(*reduce_device(device)[:3]))


def _reduce_array(array: Any) -> tuple[Any, ...]:
    record = record_of(array)
    return remembered(record.to_numpy(), record.library, record.device)


# CuPy's sparse matrices, which on the CPU are SciPy's.

_PARTS = {
    "csr": ("indices", "indptr"),
    "csc": ("indices", "indptr"),
    "coo": ("row", "col"),
    "dia": ("offsets",),
}
_CLASSES = [f"{form}_{kind}" for form in _PARTS for kind in ("matrix", "array")]
_MODULES = ("cupyx.scipy.sparse._{}", "cupyx.scipy.sparse.{}", "cupy.sparse.{}")  # newest first


def _arguments(name: str, state: dict[str, Any]) -> tuple[Any, Any]:
    """What both libraries' constructors take."""
    data, *rest = (state[part] for part in ("data", *_PARTS[name[:3]]))
    return (data, tuple(rest)) if name[:3] == "coo" else (data, *rest), tuple(state["_shape"])


@TYPE_RULES.add("reduce", *(f"{_MODULES[0].format(name[:3])}.{name}" for name in _CLASSES))
def reduce_sparse(matrix: Any) -> Any:
    name = next(cls.__name__ for cls in type(matrix).__mro__ if cls.__name__ in _CLASSES)
    device = f"cuda:{matrix.data.device.id}"
    constructor = DeviceValue(Name("scipy.sparse", name), "cupy.sparse", device, name)
    return constructor, _arguments(name, vars(matrix))


@NAME_RULES.add("bind", "cupy.sparse")
def bind_sparse(on_host: Any, device: str, name: str) -> Any:
    """Return the constructor for wherever the matrix's arrays went."""
    target = current_session().placer.follow(device, "cupy")
    if is_host(target) or name not in _CLASSES:
        return on_host
    cls = getattr(import_real("cupyx.scipy.sparse"), name)

    def make(parts: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        with on_device(target):
            if len(parts) == 3 and hasattr(cls, "_from_parts"):  # which runs no kernel
                return cls._from_parts(*parts, shape)
            return cls(parts, shape)

    return current_session().names.allow_call(make)


class _Pickled(Placeholder):
    """A sparse matrix in a plain pickle. A subclass for each format bears its name."""

    def finish(self, state: Any) -> Any:
        session, name = current_session(), type(self).__name__
        on_host = session.names.find("scipy.sparse", name)
        make = session.placer.bind(DeviceValue(on_host, "cupy.sparse", "cuda:0", name))
        args = _arguments(name, state)
        return construct(make, args, None, "call") if is_stub(make) else make(*args)


@NAME_RULES.add("use", "cupy.cusparse.MatDescriptor", "cupyx.cusparse.MatDescriptor")
class _MatDescriptor:
    """A handle of cuSPARSE, which a matrix's constructor makes anew."""

    @staticmethod
    def create() -> None:
        return None


for _name in _CLASSES:
    NAME_RULES.add("use", *(f"{module.format(_name[:3])}.{_name}" for module in _MODULES))(
        type(_name, (_Pickled,), {"__module__": __name__})
    )
