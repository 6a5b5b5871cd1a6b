"""Make torch storages and tensors and fill them, on any device, without running a kernel."""

import contextlib
import ctypes
import functools
import importlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpupickle.arrays.allocate import SMALL
from gpupickle.arrays.library import (
    Library,
    OutOfMemoryError,
    has_peers,
    kind_of,
    normalize,
    standing_for,
    stands_for,
)
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, Layout
from gpupickle.registry import BACKENDS

# MPS cannot make the compressed layouts, and an older one not even COO. A file's index does not
# tell them apart.
SPARSE = "a sparse layout"
MARK = "_pretended_device"  # an attribute of a storage, which its views share and no file gets
_SPARE_STAGES: defaultdict[Any, list[Any]] = defaultdict(list)  # by device


@functools.cache
def import_torch() -> Any:
    return importlib.import_module("torch")


def bytes_of(storage: Any) -> Any:
    torch = import_torch()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@contextlib.contextmanager
def stage_for(device: Any) -> Iterator[Any]:
    """A piece's worth of host memory, which nobody else is using."""
    spare = _SPARE_STAGES[device]
    try:
        stage = spare.pop()
    except IndexError:
        torch, pinned = import_torch(), device.type == "cuda"
        # A new thread's current device is the first, on which pinning would start a context.
        there = torch.cuda.device(device) if pinned else contextlib.nullcontext()
        with there, torch.inference_mode(False):  # or it could be written to only in that mode
            stage = torch.empty(PIECE, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    yield stage
    spare.append(stage)


def wait_for(device: Any) -> None:
    module = getattr(import_torch(), device.type)
    if device.type == "mps":
        module.synchronize()
    elif has_peers():  # whose streams do not hold up the default one, on which our threads copy
        module.current_stream(device).synchronize()
    else:
        module.synchronize(device)


class Torch(Library):
    """A block is an untyped storage."""

    package = "torch"
    required = True
    needs = (("_rebuild_sparse_tensor", SPARSE),)

    def devices(self) -> list[str]:
        torch = import_torch()
        counts = {
            "cuda": torch.cuda.is_available() and torch.cuda.device_count(),
            "mps": torch.backends.mps.is_available(),  # torch 2.4 has no `torch.mps.is_available`
            "xpu": torch.xpu.is_available() and torch.xpu.device_count(),
        }
        return [f"{kind}:{index}" for kind, count in counts.items() for index in range(count)]

    def supports(self, device: str, need: str) -> bool:
        return kind_of(device) != "mps" or need not in ("float64", "complex128", SPARSE)

    def for_device(self, device: str) -> Library:
        return _in_place_of(gpu) if (gpu := stands_for(device)) else self

    def streams_to(self, device: str) -> bool:
        return device != "cpu"

    def adopt(self, host: Array) -> Any:
        torch = import_torch()
        if host.nbytes >= SMALL:
            return torch.from_numpy(host).untyped_storage()
        storage = self.empty(host.nbytes, "cpu")
        if host.nbytes:
            ctypes.memmove(storage.data_ptr(), host.tobytes(), host.nbytes)
        return storage

    def empty(self, nbytes: int, device: str) -> Any:
        torch = import_torch()
        if device == "cpu":
            return torch.UntypedStorage(nbytes)
        with _room_on(device, nbytes):
            return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()

    def empty_arrays(self, layout: Layout, nbytes: int, count: int) -> tuple[list[Any], list[int]]:
        empty, cpu = import_torch().empty_strided, _device("cpu")
        with contextlib.suppress(ValueError, RuntimeError):  # `view` will say what is wrong
            dtype, shape, strides = _geometry(layout)
            tensors = [empty(shape, strides, dtype=dtype, device=cpu) for _ in range(count)]
            storage = tensors[0].untyped_storage()
            if storage.device == cpu and storage.nbytes() == nbytes:
                return tensors, [tensor.data_ptr() for tensor in tensors]
        return [], []

    def split(self, block: Any, sizes: list[int], device: str) -> list[Any]:
        with _room_on(device, block.nbytes()):
            return [part.clone().untyped_storage() for part in bytes_of(block).split(sizes)]

    def write(self, block: Any, start: int, address: int, nbytes: int) -> None:
        device = block.device
        if device == _device("cpu"):
            ctypes.memmove(block.data_ptr() + start, address, nbytes)
            return
        with stage_for(device) as stage:
            for done in range(0, nbytes, PIECE):
                size = min(PIECE, nbytes - done)
                ctypes.memmove(stage.data_ptr(), address + done, size)
                bytes_of(block)[start + done : start + done + size].copy_(stage[:size])

    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        dtype, shape, strides = _geometry(layout)
        empty = import_torch().empty(0, dtype=dtype, device=_device(device))
        return empty.set_(block, offset // dtype.itemsize, shape, strides)

    def synchronize(self, device: str) -> None:
        if device != "cpu":
            wait_for(_device(device))

    def release(self) -> None:
        for kind in {kind_of(device) for device in self.devices()}:
            getattr(import_torch(), kind).empty_cache()


class _InPlaceOf(Torch):
    """Marks the storages that it makes on the host with the GPU that they were on."""

    def __init__(self, gpu: str) -> None:
        self._gpu = gpu

    def adopt(self, host: Array) -> Any:
        return self._marked(super().adopt(host))

    def empty(self, nbytes: int, device: str) -> Any:
        return self._marked(super().empty(nbytes, device))

    def empty_arrays(self, layout: Layout, nbytes: int, count: int) -> tuple[list[Any], list[int]]:
        tensors, addresses = super().empty_arrays(layout, nbytes, count)
        for tensor in tensors:
            self._marked(tensor.untyped_storage())
        return tensors, addresses

    def _marked(self, storage: Any) -> Any:
        setattr(storage, MARK, self._gpu)
        return storage


_in_place_of = functools.cache(_InPlaceOf)


@functools.cache
def host_device(gpu: str) -> Any:
    """The ``torch.device("cpu")`` that stands for a GPU."""
    return standing_for(gpu, import_torch().device("cpu"))


@contextlib.contextmanager
def _room_on(device: str, nbytes: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # MPS, and CUDA when it has no room even to start, tell it only in words.
        is_full = isinstance(error, import_torch().cuda.OutOfMemoryError)
        if not (is_full or "out of memory" in str(error)):
            raise
        raise OutOfMemoryError.on(device, nbytes) from error


@functools.cache
def _device(name: str) -> Any:
    return import_torch().device(normalize(name))  # which makes "cpu" stand for no GPU


@functools.lru_cache(maxsize=4096)
def _geometry(layout: Layout) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    """The dtype, the shape and the strides, as torch has them."""
    torch = import_torch()
    dtype = vars(torch).get(layout.dtype)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {layout.dtype}")
    return dtype, layout.shape, tuple(stride // dtype.itemsize for stride in layout.strides)


TORCH = BACKENDS.add("library", "torch")(Torch())
