"""Train on any GPU, open anywhere."""

import importlib
from typing import TYPE_CHECKING, Any

from gpupickle import old_names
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
from gpupickle.imports import import_ours
from gpupickle.version import __version__

if TYPE_CHECKING:
    from gpupickle.checking.api import check
    from gpupickle.checkpoints.set_weights import set_weights
    from gpupickle.checkpoints.weights import open_weights, weights
    from gpupickle.converting.api import convert
    from gpupickle.inspecting.api import inspect, verify
    from gpupickle.interop.portable import portable
    from gpupickle.loading import Unpickler, load, loads
    from gpupickle.mixin.net import PortableNet
    from gpupickle.objects.stubs import Missing
    from gpupickle.objects.unwrap import unwrap
    from gpupickle.redirecting.api import redirect
    from gpupickle.registry import register_array, register_reducer, register_replacement
    from gpupickle.saving.api import Pickler, dump, dump_async, dumps
    from gpupickle.saving.example import Example

__all__ = [
    "DamagedFileError",
    "DeviceError",
    "Example",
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
    "check",
    "convert",
    "dump",
    "dump_async",
    "dumps",
    "inspect",
    "load",
    "loads",
    "open_weights",
    "portable",
    "redirect",
    "register_array",
    "register_reducer",
    "register_replacement",
    "set_weights",
    "unwrap",
    "verify",
    "weights",
]

DEFAULT_PROTOCOL = 5

# Each module is imported when one of its names is first used.
_NAMES = {
    "interop.portable": ["portable"],
    "saving.example": ["Example"],
    "checking.api": ["check"],
    "converting.api": ["convert"],
    "inspecting.api": ["inspect", "verify"],
    "loading": ["Unpickler", "load", "loads"],
    "objects.stubs": ["Missing"],
    "mixin": ["PortableNet"],
    "checkpoints.set_weights": ["set_weights"],
    "checkpoints.weights": ["open_weights", "weights"],
    "redirecting.api": ["redirect"],
    "registry": ["register_array", "register_reducer", "register_replacement"],
    "saving.api": ["Pickler", "dump", "dump_async", "dumps"],
    "stored": ["open_parcel"],  # not public: files of 0.1.0 reach it through `old_names`
    "objects.unwrap": ["unwrap"],
}
# What a program may ask of the module that it has put in the place of one of these.
_BORROWED = {
    "pickle": [
        "HIGHEST_PROTOCOL",
        "PickleBuffer",
        "PickleError",
        "PicklingError",
        "UnpicklingError",
    ],
    "cloudpickle": [
        "list_registry_pickle_by_value",
        "register_pickle_by_value",
        "unregister_pickle_by_value",
    ],
}


def _publish(value: Any) -> Any:
    """Have files name a public class or function by this package, so that its module can move."""
    if value.__name__ in __all__ and value.__name__ != "PortableNet":
        value.__module__ = __name__
    return globals().setdefault(value.__name__, value)


old_names.keep_importable()
for _name in __all__:
    if isinstance(globals().get(_name), type):
        _publish(globals()[_name])


def __getattr__(name: str) -> Any:
    if name in ("keras", "dask", "ray"):
        return import_ours(name)
    name = "Pickler" if name == "CloudPickler" else name
    for module, names in _NAMES.items():
        if name in names:
            return _publish(getattr(import_ours(module), name))
    for module, names in _BORROWED.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
