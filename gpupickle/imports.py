"""Look things up by name: by importing them, or without running anything."""

import functools
import importlib
import operator
import os
import sys
import threading
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

_Code = TypeVar("_Code")

# The package that `import_real` is importing, for which a redirect is to give no stand-in.
REAL_IMPORT = ContextVar("real_import", default="")

# Held while a module of ours is imported late. Python locks a module before its package, so two
# threads that enter one package by different doors would each wait for the other. It is also
# held while patches come and go: that imports, and an import may set it off, so two locks
# could deadlock.
LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):  # or a child could find it held by a thread that it lacks
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def import_ours(name: str) -> ModuleType:
    """Import a module of this package, such as "backends.torch", when it is first needed."""
    with LOCK:
        return importlib.import_module(f"gpupickle.{name}")


@functools.cache
def ours(name: str) -> Any:
    """A function or class of this package, such as "loading.array_files.read_hdf5", imported late.

    A first load so pays only for what its file and its options need.
    """
    module, _, attribute = name.rpartition(".")
    return getattr(import_ours(module), attribute)


def frozen(code: _Code) -> _Code:
    """Have files name a function or class by `gpupickle.stored`, so that its module can move."""
    code.__module__ = import_ours("stored").__name__
    return code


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
    return _spec_of(module) is not None


def file_of(module: str) -> str | None:
    """The file that importing a module would run."""
    spec = _spec_of(module)
    return spec.origin if spec and spec.has_location else None


def _spec_of(module: str) -> ModuleSpec | None:
    package, *path = module.split(".")
    try:
        spec = find_spec(package) if package.isidentifier() else None
        for name in path:
            if spec is None or spec.submodule_search_locations is None:
                return None
            spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    except (ImportError, ValueError):
        return None
    return spec


def is_third_party(module: str) -> bool:
    """Whether a module is neither Python's own, nor ours, nor the running script."""
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("gpupickle", "__main__")


def import_real(module: str) -> ModuleType:
    """Import a module itself, even where a redirect stands in for it."""
    token = REAL_IMPORT.set(module.partition(".")[0])
    try:
        return importlib.import_module(module)
    finally:
        REAL_IMPORT.reset(token)


def is_importable(package: str) -> bool:
    try:
        import_real(package)
    except Exception:  # a broken installation, such as CuPy without CUDA, raises what it likes
        return False
    return True


def import_name(module: str, qualname: str) -> Any:
    return operator.attrgetter(qualname)(importlib.import_module(module))


def exists(module: str, qualname: str) -> bool:
    """Whether a name can be imported. This imports its module."""
    try:
        import_name(module, qualname)
    except (ImportError, AttributeError, ValueError):
        return False
    return True


def name_of_code(obj: Any) -> tuple[str, str] | None:
    """The module and the qualified name under which a class or function is pickled."""
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    return (module, qualname) if isinstance(module, str) and isinstance(qualname, str) else None


def dotted_name(value: Any) -> str:
    """The full name of a class, or of an object's class."""
    cls = value if isinstance(value, type) else type(value)
    return f"{cls.__module__}.{cls.__qualname__}"


def package_of(value: Any) -> str:
    """The top-level package in which a class or function was defined."""
    return str(value.__module__).partition(".")[0]
