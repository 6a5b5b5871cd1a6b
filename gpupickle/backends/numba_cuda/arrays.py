"""Arrays on the pretended GPU, as a program sees them and as a kernel does."""

import sys
from typing import Any

import numpy as np

from gpupickle.arrays.library import host_for, stands_for


class DeviceArray(np.ndarray[Any, Any]):
    """Stands in for Numba's `DeviceNDArray`. torch and CuPy share its memory, as on a GPU."""

    __cuda_ndarray__ = True
    device: Any = host_for("cuda:0")
    stream = 0

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        return np.array(self) if ary is None else _copy(self, ary)

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        _copy(shared(ary), self)

    def bind(self, stream: Any = 0) -> "DeviceArray":
        return self

    def split(self, section: int, stream: Any = 0) -> Any:
        return (self[start : start + section] for start in range(0, len(self), section))

    def is_c_contiguous(self) -> bool:
        return self.flags.c_contiguous

    def is_f_contiguous(self) -> bool:
        return self.flags.f_contiguous

    @property
    def alloc_size(self) -> int:
        return self.nbytes

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("Numba's device arrays cannot be saved: keep their copy_to_host() instead")


def _copy(source: Any, target: Any) -> Any:
    if source.dtype != target.dtype:
        raise TypeError(f"incompatible dtype: {source.dtype} vs. {target.dtype}")
    if source.squeeze().shape != target.squeeze().shape:
        raise ValueError(f"incompatible shape: {source.shape} vs. {target.shape}")
    target[...] = source.reshape(target.shape)
    return target


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def shared(value: Any) -> Any:
    """A NumPy array over the memory of a tensor. Anything else is returned as it is."""
    return value.detach().numpy() if _is_tensor(value) else value


def is_cuda_array(obj: Any) -> bool:
    return stands_for(getattr(obj, "device", None)) is not None


def as_cuda_array(obj: Any, sync: bool = True) -> DeviceArray:
    if not (_is_tensor(obj) or is_cuda_array(obj)):
        raise TypeError("*obj* doesn't implement the cuda array interface.")
    view: DeviceArray = shared(obj).view(DeviceArray)
    return view


def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    if to is not None:
        return _copy(np.asarray(shared(obj)), to) if copy else to
    if isinstance(obj, DeviceArray):
        return obj
    return as_cuda_array(obj) if is_cuda_array(obj) else np.array(shared(obj)).view(DeviceArray)


def host_array(
    shape: Any,
    dtype: Any = np.float64,
    strides: Any = None,
    order: Any = "C",
    *unused: Any,
    **hints: Any,
) -> Any:
    return np.ndarray(shape, numpy_type(dtype), strides=strides, order=order)


def device_array(*args: Any, **kwargs: Any) -> Any:
    return host_array(*args, **kwargs).view(DeviceArray)


def numpy_type(dtype: Any) -> Any:
    """NumPy's dtype for one of its own or of Numba's."""
    numba = sys.modules["numba"]
    is_numbas = isinstance(dtype, numba.types.Type)
    return np.dtype(numba.np.numpy_support.as_dtype(dtype) if is_numbas else dtype)


class KernelArray(np.ndarray[Any, Any]):
    """An array within a kernel. Numba's integers are 64 bits wide until they are stored.

    In NumPy's arithmetic, which the simulator would use, the sum of two bytes is a byte.
    """

    def __getitem__(self, key: Any) -> Any:
        return widened(super().__getitem__(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, np.asarray(value) if self.dtype.kind in "iu" else value)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in (self.dtype.names or ()):
            raise AttributeError(name)
        return self[name]


def widened(value: Any) -> Any:
    return np.int64(value) if isinstance(value, np.integer) and value.itemsize < 8 else value


def in_kernel(value: Any) -> Any:
    """An argument or a global as a kernel has it."""
    value = shared(value)
    if type(value) is tuple:
        return tuple(map(in_kernel, value))
    if not isinstance(value, np.ndarray):
        return np.float64(value) if type(value) is float else widened(value)
    array = np.asarray(value)
    return (array.view((np.record, array.dtype)) if array.dtype.names else array).view(KernelArray)
