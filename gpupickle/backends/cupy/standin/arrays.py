"""NumPy's arrays and SciPy's sparse matrices, with the methods and manners of CuPy's."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpupickle.backends.cupy.standin.devices import Device

_SPARSE_METHODS = (
    *("toarray", "todense", "diagonal", "dot", "sum", "mean", "max", "min", "argmax", "argmin"),
    *("tocsr", "tocsc", "tocoo", "todia", "transpose", "multiply", "reshape", "__getitem__"),
    *("__matmul__", "__rmatmul__", "__mul__", "__rmul__", "__add__", "__radd__", "__sub__"),
)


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

    device: Any = Device()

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

    def __array_wrap__(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        return as_cupy(array)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return as_cupy(super().__array_function__(function, types, args, kwargs))

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __round__(self, digits: Any = None) -> Any:
        return round(self.item(), digits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Other picklers get a NumPy array, which opens anywhere."""
        return np.asarray(self).__reduce_ex__(protocol)


for _name in (
    "__getitem__",
    "argmax",
    "argmin",
    "dot",
    "mean",
    "nonzero",
    "searchsorted",
    "take",
    "trace",
):
    setattr(ndarray, _name, returning_cupy(getattr(np.ndarray, _name)))


def asarray(a: Any, dtype: Any = None, order: Any = None, *, blocking: bool = False) -> Any:
    """What was on the host is copied, as it would be to a GPU."""
    if isinstance(a, ndarray):
        return np.asanyarray(a, dtype, order)
    return np.array(a, dtype, order=order or "K").view(ndarray)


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

    def get(self, stream: Any = None) -> Any:
        matrix = _with_class(self, self.on_host)
        vars(matrix).update({k: v.get() for k, v in vars(self).items() if isinstance(v, ndarray)})
        return matrix.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_host, (self.get(),)

    def __deepcopy__(self, memo: Any) -> Any:
        return as_cupy(self.get())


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
