"""What `redirect()` changes in CuPy: which GPU it uses or, with none, what importing it gives."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpupickle.backends.cupy.standin.devices import gpu_index, stands_in
from gpupickle.backends.cupy.standin.modules import PACKAGES, is_public, stand_in_for
from gpupickle.errors import DeviceError
from gpupickle.imports import REAL_IMPORT
from gpupickle.patching import PLUMBING, caller
from gpupickle.redirecting.aliases import Alias, Aliases, state_of_imports
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.registry import BACKENDS

Function = Callable[..., Any]

PLUMBING.add(__name__.rpartition(".")[0])


@BACKENDS.add("stand_in", *PACKAGES)
def find_stand_in(name: str) -> ModuleType | None:
    """The stand-in for a module, unless the import is ours, CuPy's own or the import system's."""
    if REAL_IMPORT.get() in PACKAGES or caller().partition(".")[0] in (*PACKAGES, "importlib"):
        return None
    return stand_in_for(name) if stands_in() else None


@BACKENDS.add("redirect", "cupy")
def install(patcher: RedirectPatcher) -> None:
    cuda = sys.modules["cupy"].cuda
    patcher.briefly(_aliases)
    patcher.wrap_briefly(cuda, "Device", _on_gpu)
    patcher.wrap(cuda.runtime, "setDevice", _on_gpu)


def _aliases() -> list[Alias]:
    names, aliases = _public_names(_public_modules(state_of_imports()))

    def stand_in(real: Any) -> Any:
        # What has no stand-in, or asks for a device that is refused, fails when it is used.
        with contextlib.suppress(AttributeError, ImportError, DeviceError):
            if stands_in():  # asked only now, since asking starts the driver
                module, *attribute = names[id(real)]
                return functools.reduce(getattr, attribute, stand_in_for(module))
        return real

    return aliases.replaced(stand_in)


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
