"""NumPy's arrays and SciPy's sparse matrices, with the methods and manners of CuPy's."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpupickle.arrays.library import standing_for, stands_for
from gpupickle.backends.cupy.standin.devices import Device
from gpupickle.backends.cupy.standin.memory import pointer_to

_SPARSE_METHODS = (
    *("toarray", "todense", "diagonal", "dot", "sum", "mean", "max", "min", "argmax", "argmin"),
    *("tocsr", "tocsc", "tocoo", "todia", "transpose", "multiply", "reshape", "__getitem__"),
    *("__matmul__", "__rmatmul__", "__mul__", "__rmul__", "__add__", "__radd__", "__sub__"),
)
SPARSE_PARTS = ("data", "indices", "indptr", "row", "col", "offsets")


def as_cupy(value: Any) -> Any:
    """What NumPy or SciPy returned, as CuPy would have: even one number is an array."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value if isinstance(value, ndarray) else np.asarray(value).view(ndarray)
    if isinstance(value, tuple | list):
        items = [as_cupy(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else _rebuilt(value, items)
    if is_sparse(value) and not isinstance(value, SparseMatrix):
        return _with_class(value, sparse_class(value.__class__))
    return value


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(items) if type(sequence) in (tuple, list) else sequence


def returning_cupy(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return as_cupy(function(*args, **kwargs))

    return call


class ndarray(np.ndarray[Any, Any]):
    """Stands in for `cupy.ndarray`."""

    device: Any = standing_for("cuda:0", Device())

    data: Any = property(pointer_to)

    def __new__(
        cls,
        shape: Any,
        dtype: Any = float,
        memptr: Any = None,
        strides: Any = None,
        order: Any = "C",
    ) -> "ndarray":
        buffer, offset = (None, 0) if memptr is None else memptr.buffer()
        return super().__new__(cls, shape, dtype, buffer, offset, strides, order)

    def get(
        self, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
    ) -> Any:
        if out is None:
            return np.array(self, order=order)
        out[...] = self
        return out

    def set(self, arr: Any, stream: Any = None) -> None:
        self[...] = arr

    def toDlpack(self) -> Any:
        return self.__dlpack__()

    def ptp(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return as_cupy(np.ptp(np.asarray(self), axis, out, keepdims))

    def scatter_add(self, slices: Any, value: Any) -> None:
        np.add.at(self, wrapped(slices, self.shape), value)

    def scatter_max(self, slices: Any, value: Any) -> None:
        np.maximum.at(self, wrapped(slices, self.shape), value)

    def scatter_min(self, slices: Any, value: Any) -> None:
        np.minimum.at(self, wrapped(slices, self.shape), value)

    # CuPy's sort is always stable.

    def sort(self, axis: Any = -1, *args: Any, **options: Any) -> None:
        super().sort(axis, kind="stable")

    def argsort(self, axis: Any = -1, *args: Any, **options: Any) -> Any:
        return super().argsort(axis, kind="stable")

    # An array of indices wraps around, since a kernel cannot raise an error.

    def __getitem__(self, key: Any) -> Any:
        try:
            return as_cupy(super().__getitem__(key))
        except IndexError:
            return as_cupy(super().__getitem__(wrapped(key, self.shape)))

    def __setitem__(self, key: Any, value: Any) -> None:
        try:
            super().__setitem__(key, value)
        except IndexError:
            super().__setitem__(wrapped(key, self.shape), value)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = None) -> Any:
        if self.size:  # NumPy's own wrapping takes a step for each turn
            length = (
                self.size if axis is None else np.moveaxis(np.atleast_1d(self), axis, 0).shape[0]
            )
            indices = np.asarray(indices, np.intp) % length
        return as_cupy(super().take(indices, axis, out))

    def put(self, indices: Any, values: Any, mode: Any = "wrap") -> None:
        super().put(indices, values, mode)

    def __array_wrap__(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        return array if isinstance(array, ndarray) else np.asarray(array).view(type(self))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(function, "_implementation"):  # for like=, on which NumPy 1 would fail
            return as_cupy(function(*args, **kwargs))
        return as_cupy(super().__array_function__(function, types, args, kwargs))

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __round__(self, digits: Any = None) -> Any:
        return round(self.item(), digits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Other picklers get a NumPy array, which opens anywhere."""
        return np.asarray(self).__reduce_ex__(protocol)


for _name in ("argmax", "argmin", "dot", "mean", "nonzero", "round", "searchsorted", "trace"):
    setattr(ndarray, _name, returning_cupy(getattr(np.ndarray, _name)))


def wrapped(key: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """An index with each of its arrays of integers brought within the axis that it is for."""
    parts = [
        np.asarray(part) if isinstance(part, list | tuple) else part
        for part in (key if isinstance(key, tuple) else (key,))
    ]
    widths = [_axes_taken(part) for part in parts]
    axis = 0
    for number, (part, width) in enumerate(zip(parts, widths, strict=True)):
        is_integers = isinstance(part, np.ndarray) and part.dtype.kind in "iu"
        if is_integers and axis < len(shape) and shape[axis]:
            parts[number] = np.asarray(part, np.intp) % shape[axis]
        axis += max(0, len(shape) - sum(widths)) if part is Ellipsis else width
    return tuple(parts)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return int(np.ndim(part)) if np.asarray(part).dtype == bool else 1


def _on_device(made: Any) -> Any:
    """NumPy makes an array of objects of what it cannot read, and keeps a foreign byte order."""
    if made.dtype.hasobject:
        raise ValueError("Unsupported dtype object")
    return made.astype(made.dtype.newbyteorder("="), copy=False).view(ndarray)


def asarray(a: Any, dtype: Any = None, order: Any = None, *, blocking: bool = False) -> Any:
    """What was on the host is copied, as it would be to a GPU. A tensor on the GPU is shared."""
    if isinstance(a, ndarray):
        return np.asanyarray(a, dtype, order)
    convert = np.asarray if stands_for(getattr(a, "device", None)) else np.array
    return _on_device(convert(a, dtype, order=order or "K"))


def array(
    obj: Any, dtype: Any = None, copy: Any = True, order: Any = "K", *args: Any, **options: Any
) -> Any:
    ndmin = args[1] if len(args) > 1 else options.get("ndmin", 0)
    made = _on_device(np.array(obj, dtype, order=order)) if copy else asarray(obj, dtype, order)
    return as_cupy(made[(None,) * (ndmin - made.ndim)] if made.ndim < ndmin else made)


def asnumpy(a: Any, stream: Any = None, order: Any = "C", out: Any = None, **options: Any) -> Any:
    return a.get(order=order, out=out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def from_dlpack(array: Any, **options: Any) -> Any:
    if not hasattr(array, "__dlpack__"):  # a bare capsule
        capsule = array
        array = SimpleNamespace(__dlpack__=lambda **options: capsule)
    return np.from_dlpack(array).view(ndarray)


def is_on_device(value: Any) -> bool:
    return isinstance(value, ndarray | SparseMatrix)


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


class SparseMatrix:
    """What CuPy's sparse matrices have and SciPy's lack."""

    on_host: type
    device = Device()

    def __init__(self, arg1: Any, *args: Any, **options: Any) -> None:
        is_from_host = is_sparse(arg1) and not isinstance(arg1, SparseMatrix)
        super().__init__(arg1.copy() if is_from_host else arg1, *args, **options)  # type: ignore[call-arg]

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return as_cupy(value) if name in SPARSE_PARTS else value

    def get(self, stream: Any = None) -> Any:
        matrix = _with_class(self, self.on_host)
        vars(matrix).update({name: _on_host(value) for name, value in vars(self).items()})
        return matrix.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_host, (self.get(),)

    def __deepcopy__(self, memo: Any) -> Any:
        return as_cupy(self.get())


def _on_host(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_on_host, value))
    return np.asarray(value) if isinstance(value, ndarray) else value


@functools.cache
def sparse_class(on_host: Any) -> Any:
    """The stand-in for CuPy's class of the same name as one of SciPy's."""
    names = [name for name in _SPARSE_METHODS if hasattr(on_host, name)]
    methods = {name: returning_cupy(getattr(on_host, name)) for name in names}
    return type(on_host.__name__, (SparseMatrix, on_host), {**methods, "on_host": on_host})


def _with_class(matrix: Any, cls: Any) -> Any:
    twin = object.__new__(cls)
    vars(twin).update(vars(matrix))
    return twin
