"""Tell the user's own code, which travels, from a library's, which is only named."""

import functools
import os
import sys
import types
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from gpupickle.imports import imported
from gpupickle.objects.recipes import Name
from gpupickle.objects.stubs import StubType
from gpupickle.packages import FUSED_PACKAGES
from gpupickle.unpickling.names import REPLACED_NAMES

SCRIPT = "__main__"
CACHED: Any = type(functools.cache(id))  # what `lru_cache` makes of a function

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_SENDERS = "dask.", "distributed.", "ray.", "multiprocessing.", "joblib.externals."
_PYTHONS_OWN = os.path.dirname(os.__file__) + os.sep
_HEAP_TYPE, _IMMUTABLE = 1 << 9, 1 << 8  # among a class's flags
# The types that are built in, but that pickle does not find.
_TYPES = {
    id(cls): name
    for name, cls in vars(types).items()
    if type(cls) is type and name not in ("NoneType", "EllipsisType", "NotImplementedType")
}


def name_of_builtin(cls: Any) -> Name | None:
    return Name("types", _TYPES[id(cls)]) if id(cls) in _TYPES else None


def is_code(obj: Any) -> bool:
    """Whether an object is a class or function whose code could be stored."""
    cls = type(obj)
    if cls is FunctionType:
        return obj not in REPLACED_NAMES
    if not issubclass(cls, type):
        return cls is CACHED and hasattr(obj, "__qualname__")
    is_dynamic = obj.__flags__ & (_HEAP_TYPE | _IMMUTABLE) == _HEAP_TYPE
    # A class whose metaclass defines `__eq__` alone can be saved only by name.
    return (
        is_dynamic
        and cls is not StubType
        and cls.__hash__ is not None
        and obj not in REPLACED_NAMES
    )


def name_of(code: Any) -> tuple[str, str]:
    """The module and the qualified name of a class or function."""
    return str(code.__module__), code.__qualname__


def is_found_by_name(code: Any) -> bool:
    """Whether a class or function is what its module has under its name."""
    module, qualname = name_of(code)
    return module != SCRIPT and imported(module, qualname) is code


def needs_storing(code: Any) -> bool:
    """Whether even a program with all of this one's modules could not import some code."""
    return not is_found_by_name(code) or is_registered(str(code.__module__))


def travels(obj: Any) -> bool:
    """Whether an object is a class or function whose code goes into a file."""
    return is_code(obj) and (is_own_module(str(obj.__module__)) or needs_storing(obj))


def is_written_by_user(function: FunctionType) -> bool:
    """Whether a function is the user's, and no library's wrapper that only bears its name."""
    if function.__code__.co_filename.startswith("<attrs generated"):
        return False
    name = str(function.__globals__.get("__name__"))
    is_imported = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    return name == SCRIPT or not is_imported or is_own_module(name) or is_registered(name)


def sends_to_workers(module: str) -> bool:
    """Whether a module pickles for the user's own processes, which are to get all that it sends."""
    return f"{module}.".startswith(_SENDERS)


def is_registered(module: str) -> bool:
    """Whether a module is to be stored by value, by cloudpickle's ``register_pickle_by_value``."""
    cloudpickle = sys.modules.get("cloudpickle")
    registered = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return bool(registered) and any(f"{module}.".startswith(f"{name}.") for name in registered)


def is_own_module(name: str) -> bool:
    """Whether an imported module is Python source that no installed distribution provides."""
    module, package = sys.modules.get(name), name.partition(".")[0]
    if not isinstance(module, ModuleType) or package in (SCRIPT, "gpupickle"):
        return False
    if FUSED_PACKAGES.get(package) in sys.modules:  # which is often built in a checkout
        return False
    attributes = vars(module)
    if isinstance(file := attributes.get("__file__"), str) and os.path.isabs(file):
        return is_own_file(name, file)
    if name != package:  # a library may make submodules, as compiled ones do
        return is_own_module(package)
    folders = attributes.get("__path__") or ()  # of a namespace package
    return isinstance(file, str) or any(_is_own_folder(folder) for folder in folders)


@functools.cache
def is_own_file(module: str, file: str) -> bool:
    if not (file.endswith((".py", ".pyc")) and _is_own_folder(file)):
        return False
    # A folder that ``pip install --target`` has filled may hold the user's modules as well.
    depth = module.count(".") + (Path(file).stem == "__init__")
    if not any(any(folder.glob("*.dist-info")) for folder in Path(file).parents[depth:][:1]):
        return True
    from gpupickle.versions import installed_by

    return installed_by(module, file) is None


def _is_own_folder(path: str) -> bool:
    return not path.startswith(_PYTHONS_OWN) and _LIBRARY_FOLDERS.isdisjoint(Path(path).parts)
