"""What `redirect()` changes in CuPy: which GPU it uses or, with none, what importing it gives.

The stand-in is never put in `sys.modules`, where other threads would find it.
"""

import builtins
import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle

from gpupickle.backends.cupy.redirect import saved
from gpupickle.backends.cupy.redirect.devices import gpu_index, stands_in
from gpupickle.backends.cupy.redirect.modules import PACKAGES, is_public, stand_in_for
from gpupickle.errors import DeviceError
from gpupickle.imports import is_importable
from gpupickle.redirecting.aliases import Aliases, state_of_imports
from gpupickle.redirecting.block import RedirectPatcher, calling_frame, module_of
from gpupickle.registry import BACKENDS

__all__ = ["saved"]

Function = Callable[..., Any]


@BACKENDS.add("redirect", "cupy")
def install(patcher: RedirectPatcher) -> None:
    patcher.wrap(builtins, "__import__", _import_statement)
    patcher.wrap_everywhere(importlib, "import_module", _import_module)
    patcher.wrap_everywhere(cloudpickle.cloudpickle, "subimport", _import_module)
    patcher.after_import("cupy", _install_in_cupy)


def _is_for_the_stand_in(name: str) -> bool:
    return name.partition(".")[0] in PACKAGES and not _needs_the_real_one() and stands_in()


def _needs_the_real_one() -> bool:
    """Whether an import is CuPy's own, the import system's, or ours in looking for its GPUs."""
    caller = calling_frame()
    if module_of(caller).startswith(("importlib", "gpupickle.backends.")):
        return True
    stack = (frame for frame, _ in traceback.walk_stack(caller))
    in_cupy = any(module_of(frame).partition(".")[0] in PACKAGES for frame in stack)
    return in_cupy or caller.f_code is is_importable.__code__


def _import_statement(
    original: Function,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    # Compiled code passes an empty list, and then takes the module from `sys.modules`.
    if level or fromlist == [] or not _is_for_the_stand_in(name):
        return original(name, globals, locals, fromlist, level)
    module = stand_in_for(name)
    return module if fromlist else stand_in_for(name.partition(".")[0])


def _import_module(original: Function, name: str, *args: Any, **kwargs: Any) -> Any:
    return stand_in_for(name) if _is_for_the_stand_in(name) else original(name, *args, **kwargs)


def _install_in_cupy(patcher: RedirectPatcher) -> None:
    names, aliases = _public_names(_public_modules(state_of_imports()))

    def stand_in(real: Any) -> Any:
        with contextlib.suppress(DeviceError):  # what has no stand-in fails as it would have
            if stands_in():  # asked only now, since asking starts the driver
                module, *attribute = names[id(real)]
                return functools.reduce(getattr, attribute, stand_in_for(module))
        return real

    patcher.replace(aliases.replaced(stand_in))
    cuda = sys.modules["cupy"].cuda
    patcher.wrap_class(cuda, "Device", _on_gpu)
    patcher.wrap(cuda.runtime, "setDevice", _on_gpu)


@functools.lru_cache(maxsize=1)
def _public_modules(imports: tuple[int, int]) -> tuple[ModuleType, ...]:
    """CuPy's imported modules. They are listed again when the state of `imports` changes."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in PACKAGES]
    modules = map(sys.modules.get, sorted(filter(is_public, names), key=len, reverse=True))
    return tuple(module for module in modules if type(module) is ModuleType)  # and not lazy


@functools.lru_cache(maxsize=1)
def _public_names(modules: tuple[ModuleType, ...]) -> tuple[dict[int, tuple[str, ...]], Aliases]:
    """The shortest name of each of CuPy's modules, functions and classes, and others' for them."""
    found: list[tuple[Any, tuple[str, ...]]] = [(each, (each.__name__,)) for each in modules]
    for module in modules:
        members = vars(module).items()
        found += [(obj, (module.__name__, k)) for k, obj in members if _is_cupys_own(k, obj)]
    aliases = Aliases([obj for obj, _ in found], outside=(*PACKAGES, "cupy_backends"))
    return {id(obj): name for obj, name in found}, aliases


def _is_cupys_own(name: str, obj: Any) -> bool:
    if name == "_default_memory_pool":  # which scripts keep in a global
        return True
    if name.startswith("_") or not callable(obj):
        return False
    return str(getattr(obj, "__module__", type(obj).__module__)).startswith("cupy")


def _on_gpu(original: Function, device: Any = None) -> Any:
    index = None if device is None else gpu_index(int(device))
    return original(device if index is None else index)
