"""Give code the plain forms: by a stand-in for a package that is absent, or else by patches."""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpupickle.backends.fused import names
from gpupickle.errors import DeviceError
from gpupickle.imports import REAL_IMPORT, file_of, is_importable, is_present, ours
from gpupickle.packages import FUSED_PACKAGES
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.redirecting.probes import callers_instruction, is_probing
from gpupickle.redirecting.scope import is_redirecting
from gpupickle.registry import BACKENDS

Function = Callable[..., Any]

_METHODS = ("__init__", "forward", "step")


class NotCoveredError(DeviceError, NotImplementedError):
    """An argument has no plain form."""


def refuse(owner: str, **arguments: Any) -> None:
    """Raise if any of some arguments was given: that is, is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotCoveredError(f"redirect's plain torch form of {owner} does not cover {name}")


class _NoSuchModule(DeviceError, ModuleNotFoundError):
    pass


class _NoSuchName(DeviceError, AttributeError):
    pass


def _lacking(name: str) -> str:
    return f"{name} cannot be imported here, and redirect has no plain torch form of it"


@functools.cache
def _plain_forms() -> dict[names.Key, Any]:
    """All are named at once, since one may make another."""
    made: dict[str, Any] = {}
    for key, path in names.plain_forms().items():
        if path not in made:
            made[path] = ours("backends.fused.saved.named")(ours(f"backends.fused.{path}"), *key)
    return {key: made[path] for key, path in names.plain_forms().items()}


# Where the package is absent


@BACKENDS.add("stand_in", *FUSED_PACKAGES)
def find_stand_in(name: str) -> ModuleType | None:
    """The stand-in for a module, unless its package works or the code can do without it."""
    package = name.partition(".")[0]
    if not is_redirecting() or REAL_IMPORT.get() == package or _works(package) or is_probing():
        return None
    return _module(name)


def _works(package: str) -> bool:
    if getattr(sys.modules.get(package), "__file__", None):
        return True
    file = file_of(package)
    if file is None and file_of(f"{package}.{package}"):  # only a clone of its repository is here
        return False
    return is_present(package, "__name__") and not _is_broken(package, file)


@functools.cache
def _is_broken(package: str, file: str | None) -> bool:
    """This is remembered, since a model may import the package in each call."""
    return not is_importable(package)


@functools.cache
def _module(name: str) -> ModuleType:
    if not names.is_covered_module(name):
        raise _NoSuchModule(_lacking(name))
    return _Module(name)


class _Module(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name, f"Stands in for {name}, with plain torch.")
        self.__spec__ = ModuleSpec(name, None)
        if name in names.VERSIONS:
            self.__version__ = names.VERSIONS[name]

    def __getattr__(self, name: str) -> Any:
        module, path = self.__name__, f"{self.__name__}.{name}"
        if name == "__all__":
            return [each for _, each in names.plain_forms() if names.definition_of(module, each)]
        key = names.definition_of(module, name)
        # Of the two functions that bear their module's name, only xformers' hides it.
        if names.is_covered_module(path) and not (key and module == "xformers.ops"):
            return _module(path)
        if key is None:  # an import statement would put its own words in an `AttributeError`
            is_import = callers_instruction()[0] == "IMPORT_FROM"
            raise (_NoSuchModule if is_import else _NoSuchName)(_lacking(path))
        return _plain_forms()[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


# Where it is installed


def install(package: str, patcher: RedirectPatcher) -> None:
    for module, its_names in names.needing_a_gpu().items():
        if module.startswith(f"{package}."):
            patcher.after_import(module, functools.partial(_patch, module, its_names))


def _patch(module: str, its_names: list[str], patcher: RedirectPatcher) -> None:
    real = sys.modules[module]
    for name in filter(vars(real).__contains__, its_names):  # which differ by version
        theirs, wrapper = getattr(real, name), functools.partial(_without_cuda, (module, name))
        if not isinstance(theirs, type):
            patcher.wrap_everywhere(real, name, functools.partial(wrapper, "__call__"))
            continue
        for method in filter(vars(theirs).__contains__, _METHODS):
            patcher.wrap(theirs, method, functools.partial(wrapper, method))


def _without_cuda(
    key: names.Key, method: str, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    has_cuda = ours("backends.torch.redirect.devices.has_cuda")
    return (original if has_cuda() else getattr(_plain_forms()[key], method))(*args, **kwargs)


for _package in FUSED_PACKAGES:
    BACKENDS.add("redirect", _package)(functools.partial(install, _package))
