"""Train on any GPU, open anywhere."""

import importlib
from types import ModuleType

from gpupickle.ambient import portable
from gpupickle.conversion import convert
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
from gpupickle.inspection import inspect, verify
from gpupickle.loading import Unpickler, load, loads
from gpupickle.missing import Missing
from gpupickle.mixin import PortableNet
from gpupickle.parameters import set_weights, weights
from gpupickle.registry import register_array, register_reducer, register_replacement
from gpupickle.saving import Pickler, dump, dumps
from gpupickle.version import __version__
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


def __getattr__(name: str) -> ModuleType:
    """Import `gpupickle.keras`, `.dask` or `.ray` when it is first used."""
    if name not in ("keras", "dask", "ray"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
