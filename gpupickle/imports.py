"""Look things up by name: by importing them, or without running anything."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any


def imported(module: str, qualname: str) -> Any:
    """What a name stands for if its module has been imported, or else None."""
    found = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def is_present(module: str, qualname: str) -> bool:
    """Of a module that has not been imported, this can tell only whether its file is there."""
    if sys.modules.get(module) is not None:
        return qualname.partition(".")[0] in dir(sys.modules[module])
    package, *path = module.split(".")
    try:
        spec = find_spec(package) if package.isidentifier() else None
        for name in path:
            if spec is None or spec.submodule_search_locations is None:
                return False
            spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    except (ImportError, ValueError):
        return False
    return spec is not None


def is_importable(package: str) -> bool:
    try:
        importlib.import_module(package)
    except Exception:  # a broken installation, such as CuPy without CUDA, raises what it likes
        return False
    return True


def import_name(module: str, qualname: str) -> Any:
    found = importlib.import_module(module)
    for name in qualname.split("."):
        found = getattr(found, name)
    return found
