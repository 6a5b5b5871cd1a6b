"""Turn what a call returns into data that JSON holds, and that names no class or device."""

import array
import base64
import dataclasses
import enum
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

# By path: the `repr` of a plain value, or an array's "dtype", "format", "shape" and "data".
Outputs = dict[str, str | dict[str, Any]]
Leaves = Iterator[tuple[str, Any]]

PYTHON_FLOAT = "float"  # in place of a dtype: the precision that it was computed in is unknown
_ORDER = "<" if sys.byteorder == "little" else ">"
_HAVE_GOOD_REPR = {"builtins", "datetime", "decimal", "fractions", "pathlib", "uuid"}
_MOST_STEPS = 100_000  # of an iterator, which may never end


def flatten(output: Any) -> Outputs:
    return dict(_leaves("output", output, ()))


def _leaves(path: str, value: Any, holders: tuple[int, ...]) -> Leaves:
    if id(value) in holders or _is(value, "torch", "device") or _is(value, "cupy.cuda", "Device"):
        return
    value, holders = _on_host(value), (*holders, id(value))
    if leaf := _leaf(value):
        yield path, leaf
        return
    parts = list(_parts(path, value))
    if not parts:
        yield path, "nothing"
    for step, part in parts:
        yield from _leaves(path + step, part, holders)


def _is(value: Any, module: str, *names: str) -> bool:
    """Whether a value is of one of a library's classes. Without importing it, none can be."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _on_host(value: Any) -> Any:
    """Bring any library's array to NumPy, or to torch's CPU for a dtype that NumPy lacks."""
    if _is(value, "torch", "Tensor"):
        tensor = value.detach().cpu()
        if tensor.is_nested:
            return tensor.unbind()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return tensor if is_narrow else tensor.numpy(force=True)
    if _is(value, "cupy", "ndarray") or _is(value, "cupyx.scipy.sparse", "spmatrix"):
        value = value.get(order="A") if hasattr(value, "flags") else value.get()
    if _is(value, "cudf", "DataFrame", "Series", "Index"):
        return value.to_pandas()
    if _is(value, "chainer", "Variable"):
        return _on_host(value.array)
    if _is(value, "pandas", "Index") or _is(value, "pandas.api.extensions", "ExtensionArray"):
        values = value.to_numpy()
        return values if values.dtype.kind in "biufc" else value.tolist()
    is_array = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    has_labels = _is(value, "pandas", "DataFrame", "Series") or _is(
        value, "numpy.ma", "MaskedArray"
    )
    if not is_array or has_labels:
        return value
    values = sys.modules["numpy"].asarray(value)
    return values.tolist() if values.dtype.kind in "OSTU" else values


def _leaf(value: Any) -> str | dict[str, Any] | None:
    if _is(value, "torch", "Tensor"):
        return _array(value.float().numpy(), str(value.dtype).removeprefix("torch."))
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.names:
        is_extra = value.dtype.type.__module__ == "ml_dtypes"
        return _array(value.astype("float32") if is_extra else value, value.dtype.name)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, str):
        return str.__repr__(value)
    if isinstance(value, complex):
        return _numbers([value.real, value.imag], [2])
    if type(value) in (int, float):
        return _numbers([value], []) or repr(value)
    if type(value) in (list, tuple):
        return _numbers(value, [len(value)])
    is_plain = value is None or isinstance(value, int | bytes | bytearray)
    return repr(value) if is_plain else None


def _array(values: Any, dtype: str) -> dict[str, Any]:
    return _encoded(dtype, values.dtype.str, values.shape, values.tobytes())


def _numbers(values: Sequence[Any], shape: list[int]) -> dict[str, Any] | None:
    kinds = set(map(type, values))
    if kinds == {int} and max(map(abs, values)) < 1 << 63:
        return _encoded("int64", f"{_ORDER}i8", shape, array.array("q", values).tobytes())
    if float in kinds and kinds <= {int, float}:
        return _encoded(PYTHON_FLOAT, f"{_ORDER}f8", shape, array.array("d", values).tobytes())
    return None


def _encoded(dtype: str, layout: str, shape: Sequence[int], data: bytes) -> dict[str, Any]:
    text = base64.b64encode(data).decode()
    return {"dtype": dtype, "format": layout, "shape": list(shape), "data": text}


def _parts(path: str, value: Any) -> Iterable[tuple[str, Any]]:
    """What a value that is no leaf is made of, each with the step that leads to it."""
    if _is(value, "pandas", "DataFrame"):
        labels = _unique(map(_key, value.columns))
        columns = (value.iloc[:, number].array for number in range(len(labels)))
        axes = (".columns", value.columns), (".index", value.index)
        return *axes, *zip(labels, columns, strict=True)
    if _is(value, "pandas", "Series"):
        return (".index", value.index), (".values", value.array)
    if _is(value, "numpy.ma", "MaskedArray"):
        return (".data", value.filled()), (".mask", sys.modules["numpy.ma"].getmaskarray(value))
    if _is(value, "numpy", "ndarray"):
        return ((_key(name), value[name]) for name in value.dtype.names)
    if _is(value, "scipy.sparse", "spmatrix", "sparray"):
        rows = value.tocsr(copy=True)
        rows.sum_duplicates()
        return (
            (f".{name}", getattr(rows, name)) for name in ("shape", "indptr", "indices", "data")
        )
    if isinstance(value, Mapping):
        return zip(_unique(map(_key, value)), value.values(), strict=True)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip((f".{name}" for name in value._fields), value, strict=True)
    if isinstance(value, Set):
        return [("", sorted(value, key=repr))]
    if isinstance(value, Sequence):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, Iterator):
        items = [item for item, _ in zip(value, range(_MOST_STEPS + 1), strict=False)]
        if len(items) > _MOST_STEPS:
            raise ValueError(f"{path} goes on for more than {_MOST_STEPS:,} steps")
        return [("", items)]
    return _attributes(path, value)


def _attributes(path: str, value: Any) -> Iterable[tuple[str, Any]]:
    package = type(value).__module__.partition(".")[0]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif package in _HAVE_GOOD_REPR or package == "pandas":
        names = []
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    if names := [name for name in names if name[:2] != "__" and hasattr(value, name)]:
        return ((f".{name}", getattr(value, name)) for name in names if name != "device")
    if " at 0x" in repr(value):
        raise TypeError(f"{path} is a {type(value).__name__}, which has no values to compare")
    return [("", repr(value))]


def _key(key: Any) -> str:
    return f"[{key.item() if _is(key, 'numpy', 'generic') else key!r}]"


def _unique(steps: Iterable[str]) -> list[str]:
    """Tell apart the steps that would read alike, as two columns of one name do."""
    found: dict[str, None] = {}
    for step in steps:
        found[f"{step}#{len(found)}" if step in found else step] = None
    return list(found)
