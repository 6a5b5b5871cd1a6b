"""Train on any GPU, open anywhere."""

import importlib
from typing import TYPE_CHECKING, Any

from gpupickle.errors import (
    DamagedFileError,
    DeviceError,
    GPUPickleError,
    GPUPickleWarning,
    LoadError,
    MissingCodeError,
    SaveError,
    UnsafeError,
)
from gpupickle.version import __version__

if TYPE_CHECKING:
    from gpupickle.ambient import portable
    from gpupickle.conversion import convert
    from gpupickle.inspection import inspect, verify
    from gpupickle.loading import Unpickler, load, loads
    from gpupickle.missing import Missing
    from gpupickle.mixin import PortableNet
    from gpupickle.parameters import set_weights, weights
    from gpupickle.registry import register_array, register_reducer, register_replacement
    from gpupickle.saving import Pickler, dump, dumps
    from gpupickle.wrappers import unwrap

__all__ = [
    "DamagedFileError",
    "DeviceError",
    "GPUPickleError",
    "GPUPickleWarning",
    "LoadError",
    "Missing",
    "MissingCodeError",
    "Pickler",
    "PortableNet",
    "SaveError",
    "Unpickler",
    "UnsafeError",
    "__version__",
    "convert",
    "dump",
    "dumps",
    "inspect",
    "load",
    "loads",
    "portable",
    "register_array",
    "register_reducer",
    "register_replacement",
    "set_weights",
    "unwrap",
    "verify",
    "weights",
]

# Each module is imported when one of its names is first used.
_NAMES = {
    "ambient": ["portable"],
    "conversion": ["convert"],
    "inspection": ["inspect", "verify"],
    "loading": ["Unpickler", "load", "loads"],
    "missing": ["Missing"],
    "mixin": ["PortableNet"],
    "parameters": ["set_weights", "weights"],
    "registry": ["register_array", "register_reducer", "register_replacement"],
    "saving": ["Pickler", "dump", "dumps"],
    "wrappers": ["unwrap"],
}


def __getattr__(name: str) -> Any:
    if name in ("keras", "dask", "ray"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _NAMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
