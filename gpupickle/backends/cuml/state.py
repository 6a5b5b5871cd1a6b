"""A cuML estimator's attributes, out of the wrappers that each release put them in."""

import importlib
import inspect
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.backends.rapids import Refusal
from gpupickle.format.strides import Array
from gpupickle.imports import package_of
from gpupickle.objects.stubs import ARGS, Missing, is_stub

_REQUIRED: Any = object()
_WIDTHS = "n_features_in_", "n_cols", "n_features_", "_n_features_", "n_dims"


class Saved:
    """The attributes of one estimator, with their arrays on the host.

    One that is None counts as absent. Until 0.17 an array's name began with an underscore, so
    that spelling is tried too.
    """

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.raw = attributes

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, *names: str, default: Any = None) -> Any:
        """The value under the first of these names that has one."""
        keys = (key for name in names for key in (name, f"_{name}") if key in self.raw)
        values = (unwrapped(self.raw[key]) for key in keys)
        return next((value for value in values if value is not None), default)

    def need(self, *names: str) -> Any:
        value = self.get(*names, default=_REQUIRED)
        if value is _REQUIRED:
            raise Refusal(f"it has no {names[0]}, so its layout is not one that is known")
        return value

    def array(self, *names: str) -> Array:
        """A C-ordered array, which is what scikit-learn's compiled code takes."""
        value = self.need(*names)
        if is_stub(value):
            needs = "; cuDF's objects need pandas, which in safe mode must be trusted"
            raise Refusal(f"its {names[0]} is a {type(value).__name__} that was not read{needs}")
        return np.ascontiguousarray(value)

    def matrix(self, *names: str) -> Any:
        """The same, for rows that may be sparse."""
        value = self.need(*names)
        return value.tocsr() if hasattr(value, "tocsr") else self.array(*names)

    def number(self, *names: str, default: Any = _REQUIRED) -> Any:
        """A number, which some releases keep as an array of one."""
        value = self.need(*names) if default is _REQUIRED else self.get(*names, default=default)
        return np.asarray(value).item()

    def classes(self, *names: str) -> Array:
        """The labels, in the dtype that `predict` gave them, which old releases keep apart."""
        classes, dtype = self.array(*names), self.get("target_dtype")
        is_cast = isinstance(dtype, np.dtype) and {dtype.kind, classes.dtype.kind} <= set("biuf")
        return classes.astype(dtype) if is_cast else classes

    def inner(self, name: str) -> "Saved":
        """The attributes of a solver or the like, which are none if there is no such part."""
        return Saved(getattr(self.raw.get(name), "__dict__", {}))

    def take(self, names: str) -> dict[str, Any]:
        """Those of some attributes that are present."""
        return {name: self.get(name) for name in names.split() if name in self}

    @property
    def width(self) -> int | None:
        """The number of features, which only a fitted estimator knows."""
        return self.number(*_WIDTHS, default=0) or None


def unwrapped(value: Any) -> Any:
    """What a wrapper of cuML's holds, with NumPy's arrays and SciPy's in place of a GPU's."""
    if isinstance(value, Missing) and package_of(type(value)) in ("cuml", "builtins"):
        return _contents(value)
    if isinstance(value, LazyArray):
        return np.asarray(value)
    if package_of(type(value)) == "cudf" and not is_stub(value):
        return value.to_pandas()
    if package_of(type(value)) in ("cupy", "cupyx") and not is_stub(value):
        return value.get(order="A") if hasattr(value, "flags") else value.get()
    return list(map(unwrapped, value)) if type(value) is list else value


def _contents(wrapper: Missing) -> Any:
    attributes = vars(wrapper)
    if attributes.keys() >= {"data", "indices", "indptr", "shape"}:  # a SparseCumlArray
        parts = tuple(unwrapped(attributes[name]) for name in ("data", "indices", "indptr"))
        matrix = importlib.import_module("scipy.sparse").csr_matrix(parts, attributes["shape"])
        matrix.check_format(full_check=True)
        return matrix
    for name in "input_value", "array":  # of a CumlArrayDescriptorMeta, or an ArrayIndexPair
        if name in attributes:
            return unwrapped(attributes[name])
    if attributes.keys() == {ARGS} and len(attributes[ARGS]) == 1:  # a Cache, or a number
        return unwrapped(attributes[ARGS][0])
    return wrapper


def sklearn(name: str) -> Any:
    """A class or function of scikit-learn, by its dotted name within that package."""
    module, _, last = f"sklearn.{name}".rpartition(".")
    return getattr(importlib.import_module(module), last)


def configured(cls: Any, **options: Any) -> Any:
    """An estimator with those of the options that this release of scikit-learn has."""
    known = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in options.items() if name in known})


def fitted(model: Any, **attributes: Any) -> Any:
    vars(model).update(attributes)
    return model
