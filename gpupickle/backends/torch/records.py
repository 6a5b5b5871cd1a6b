"""Say where a tensor's bytes are, and read them from any device without running a kernel."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from gpupickle.arrays.library import ADDRESSABLE, kind_of, normalize
from gpupickle.arrays.memory import HOST, Deferred, Memory, bytes_at
from gpupickle.arrays.pinned import PORTABLE, is_pinned
from gpupickle.arrays.record import Record
from gpupickle.backends.torch.storage import bytes_of, import_torch, stage_for, wait_for
from gpupickle.format.strides import Array, Layout, extent


def record_of(tensor: Any, dtype: Any = None) -> Record:
    """The record of a strided tensor's bytes, read as its own dtype or as `dtype`."""
    layout, low, high, itemsize = _measure(dtype or tensor.dtype, tensor.shape, tensor.stride())
    on_host = tensor.is_cpu
    device = "cpu" if on_host else normalize(str(tensor.device))
    if not on_host and kind_of(device) not in ADDRESSABLE:
        dense = Layout.dense(layout.dtype, layout.shape)
        return Record(dense, "torch", device, Deferred(lambda: host_bytes(tensor)), 0, tensor)
    storage = tensor.untyped_storage()
    offset = tensor.storage_offset() * itemsize
    if high > low and offset + high > storage.nbytes():
        raise ValueError("its storage has been freed, as it is for the shards that a rank lacks")
    if not on_host:
        return Record(layout, "torch", device, _DeviceMemory(storage), offset, tensor)
    address = tensor.data_ptr()
    if address % itemsize:  # no tensor could be laid over a payload that it shared with others
        return record_of(tensor.detach().clone())
    return Record(layout, "torch", device, HOST, address, tensor, storage)


@functools.lru_cache(maxsize=4096)
def _measure(dtype: Any, shape: Any, strides: tuple[int, ...]) -> tuple[Layout, int, int, int]:
    size = dtype.itemsize
    layout = Layout(
        str(dtype).removeprefix("torch."), tuple(shape), tuple(size * s for s in strides)
    )
    low, high, _, _ = extent(layout)
    return layout, low, high, size


def host_bytes(tensor: Any) -> Array:
    host: Array = tensor.detach().cpu().reshape(-1).contiguous().view(import_torch().uint8).numpy()
    return host


class _DeviceMemory(Memory):
    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _DeviceMemory) and other._storage._cdata == self._storage._cdata

    def __hash__(self) -> int:
        return hash(self._storage._cdata)

    def synchronize(self) -> None:
        wait_for(self._storage.device)

    def read(self, start: int, address: int, nbytes: int) -> None:
        source = bytes_of(self._storage)[start : start + nbytes]
        if is_pinned(address):
            import_torch().from_numpy(bytes_at(address, nbytes)).copy_(source)
            return
        with stage_for(self._storage.device) as stage:
            stage[:nbytes].copy_(source)
            ctypes.memmove(address, stage.data_ptr(), nbytes)

    @property
    def can_pin(self) -> bool:  # type: ignore[override]
        return bool(self._storage.device.type == "cuda")

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        cuda, device = import_torch().cuda, self._storage.device

        def call(function: Any, *arguments: int) -> None:
            with cuda.device(device):
                cuda.check_error(int(function(*arguments)))

        call(cuda.cudart().cudaHostRegister, address, nbytes, PORTABLE)
        return functools.partial(call, cuda.cudart().cudaHostUnregister, address)
