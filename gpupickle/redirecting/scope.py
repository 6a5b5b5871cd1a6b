"""The scope that a thread is in: where it sends each device, and the patches that go with it."""

import builtins
import contextlib
import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

from gpupickle.arrays.library import Library
from gpupickle.errors import DeviceError
from gpupickle.imports import LOCK, imported
from gpupickle.objects.attributes import vars_of
from gpupickle.packages import REDIRECTED_PACKAGES, is_cuda_extension
from gpupickle.patching import PLUMBING, Patcher, Scope, Scoped, caller, own_attribute, unwind
from gpupickle.redirecting.aliases import Alias, state_of_imports
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.options import AUTO
from gpupickle.unpickling.placement import REDIRECTION, SCOPE_DEVICE, Placement

E = TypeVar("E", bound=Exception)
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Enter = Callable[[], contextlib.AbstractContextManager[Any]]
Finder = Callable[[], list[Alias]]
Swap = tuple[Any, str, Any, Any]  # a namespace, a name, its value and the patch

PLUMBING.add(__name__.rpartition(".")[0])

# What each thread that is started from a scope does its work in, if a whole program is redirected.
FOR_EVERY_THREAD: list[Enter] = []
# What is then called with the name of each redirected package, once it has been imported.
FOR_EVERY_PACKAGE: list[Callable[[str], None]] = []

_PRETEND_GPU = ContextVar("pretend_gpu", default=False)


class NeedsGPUError(DeviceError, RuntimeError):
    """Something has no form but on a GPU. Code that probes for one expects a `RuntimeError`."""

    @classmethod
    def of(cls: type[E], what: str) -> E:
        return cls(f"{what} needs a real CUDA GPU: it has no CPU form that redirect could use")


class NeedsCUDACError(NeedsGPUError, ModuleNotFoundError):
    """A module cannot be imported. Code that has another path catches an `ImportError`."""


class Redirection:
    """Where requests for devices go, in one scope or in every call of one model."""

    def __init__(self, device: Any = AUTO, *, is_asked_for: bool = True) -> None:
        self.is_asked_for = is_asked_for  # and not the choice of a load
        self._device = SCOPE_DEVICE.get() if device is AUTO else device
        self.placement = Placement(self._device)
        self.covers_threads = False  # whether the work that it gives to other threads enters it too
        self.plan: tuple[object, list[Swap]] = None, []  # see `RedirectPatcher`

    def scope(self, pretend_gpu: bool | None = None) -> Scope:
        """By default it pretends if the present scope does."""
        pretend_gpu = _PRETEND_GPU.get() if pretend_gpu is None else pretend_gpu
        values = {REDIRECTION: self, _PRETEND_GPU: pretend_gpu, SCOPE_DEVICE: self._device}
        return Scope([_PATCHER], values)

    def serve_model(self) -> None:
        """Cover threads from now on, and leave the patches in between calls."""
        self.covers_threads = True
        _PATCHER.models.add(self)

    def scoped(self) -> Scoped:
        """What enters this redirection, on any thread, and pretends if the present scope does."""
        return Scoped(functools.partial(self.scope, _PRETEND_GPU.get()))

    def resume(self) -> contextlib.AbstractContextManager[None]:
        """What one call of a model runs in."""
        return contextlib.nullcontext() if self.is_current() else self.scoped()

    def is_current(self) -> bool:
        # A thread may have been handed a copy of the context of one that is in a scope.
        return REDIRECTION.get() is self and bool(_THREAD.scopes)


def constant_to_compiler(function: F) -> F:
    """Have `torch.compile` call a function, and not trace it.

    This is torch's `assume_constant_result`, which takes seconds to import.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_in_scope() -> bool:
    """Whether this thread has the patches. Unlike a context variable, a compiler can trace it."""
    return bool(_THREAD.scopes)


def is_redirecting() -> bool:
    return REDIRECTION.get() is not None


def target_of(device: str, library: Library) -> str:
    """Where a request for one of a library's accelerators goes, spelled alike if it stays."""
    redirection: Redirection | None = REDIRECTION.get()
    return _decide(device, library, redirection.placement.rules) if redirection else device


@constant_to_compiler
def _decide(device: str, library: Library, rules: str) -> str:
    """This may look for devices, which cannot be traced. Other `rules` make it compile anew."""
    redirection: Redirection = REDIRECTION.get()
    return redirection.placement.of_value(device, library)


def pretends(*, except_to: tuple[str, ...] = ()) -> bool:
    """Whether the code that is asking is to be told that there is a GPU."""
    return _PRETEND_GPU.get() and caller().partition(".")[0] not in ("gpupickle", *except_to)


# Patches


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: set[object] = set()
        self.undo: list[Callable[[], object]] = []
        self.checks: list[Callable[[], None]] = []
        self.is_installing = False


_THREAD = _Thread()


def at_end(check: Callable[[], None]) -> None:
    """Call a function, which may raise, once this thread has left its scopes."""
    _THREAD.checks.append(check)


class RedirectPatcher(Patcher):
    """Patches each library when it has been imported, so that a scope need import none."""

    def __init__(self) -> None:
        super().__init__(_install, rank=1)  # so `portable()` is given devices that are here
        self._awaited: dict[str, Callable[[RedirectPatcher], None]] = {}
        self._for_threads: dict[Function, Function] = {}
        # To put all the patches in and take them out would cost more than a small model's call.
        # So they stand while a model lives, but for the few that other code could notice.
        self.models: weakref.WeakSet[Redirection] = weakref.WeakSet()
        self._brief: tuple[Finder, ...] = ()
        self._swapped: list[Swap] | None = None  # while any thread is in a scope

    def briefly(self, find: Finder) -> None:
        """Set each (owner, name, value) that `find()` gives, but only while a scope is open."""
        self.undo.append(functools.partial(setattr, self, "_brief", self._brief))
        self._brief += (find,)
        if self._swapped is not None:
            self._swap(_swaps([find]))

    def wrap_class(self, module: Any, name: str, wrapper: Function) -> None:
        """Like `wrap`, for calls of a compiled class, whose own methods cannot be changed."""
        self.briefly(lambda: [self.patch_for(module, name, wrapper)])

    def after_import(self, package: str, install: Callable[["RedirectPatcher"], None]) -> None:
        self.undo.append(functools.partial(self._awaited.pop, package, None))
        self._awaited[package] = install

    def wrap_after_import(self, module: str, wrappers: dict[str, Function]) -> None:
        """Wrap a module's functions, by their qualified names. Its release may lack some."""

        def install(patcher: RedirectPatcher) -> None:
            for qualname, wrapper in wrappers.items():
                if imported(module, qualname):
                    path, _, name = qualname.rpartition(".")
                    owner = imported(module, path) if path else sys.modules[module]
                    patcher.wrap_everywhere(owner, name, wrapper)

        self.after_import(module, install)

    def on_each_thread(self, enter: Function, leave: Function) -> None:
        """Have a thread call `enter` in its first scope, and `leave`, maybe twice, at the end."""
        self.undo.append(functools.partial(self._for_threads.pop, enter, None))
        self._for_threads[enter] = leave

    def hold(self, holder: object) -> None:
        with LOCK:
            super().hold(holder)
            _THREAD.scopes.add(holder)
            if self._swapped is None:
                self._swap(self._planned(REDIRECTION.get()))
        self.catch_up()

    def release(self, holder: object) -> None:
        _THREAD.scopes.discard(holder)
        if not _THREAD.scopes:
            unwind(_THREAD.undo)
        with LOCK:
            self._holders.discard(holder)
            if not self._holders:
                for space, name, old, new in self._swapped or ():
                    if space.get(name) is new:
                        space[name] = old
                self._swapped = None
                if not self.models:
                    super().release(holder)
        while _THREAD.checks and not _THREAD.scopes:
            _THREAD.checks.pop()()

    def _planned(self, redirection: Redirection) -> list[Swap]:
        """The brief patches. To find them is slow, so a model's calls share what one has found."""
        state = self._brief, state_of_imports(), len(vars_of(sys.modules.get("__main__")))
        if redirection.plan[0] != state:
            redirection.plan = state, _swaps(self._brief)
        return redirection.plan[1]

    def _swap(self, swaps: list[Swap]) -> None:
        self._swapped = (self._swapped or []) + swaps
        for space, name, old, new in swaps:
            if space.get(name) is old:
                space[name] = new

    def catch_up(self) -> None:
        """Patch the libraries that have been imported since this was last called."""
        if _THREAD.is_installing:  # which imports, and a backend that is half imported has no rules
            return
        # One that is patched may await others.
        while package := next(filter(_is_imported, self._awaited.keys() & sys.modules.keys()), ""):
            with LOCK:
                if install := self._awaited.pop(package, None):
                    try:
                        _THREAD.is_installing = True
                        install(self)
                    finally:
                        _THREAD.is_installing = False
        for enter, leave in list(self._for_threads.items()):
            if leave not in _THREAD.undo:
                _THREAD.undo.append(leave)
                enter()


class _Attributes:
    """Those of a class or a function, to be read and written as a module's are."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, name: str) -> Any:
        return own_attribute(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


def _swaps(finders: Iterable[Finder]) -> list[Swap]:
    return [
        (space, name, space.get(name), value)
        for find in finders
        for owner, name, value in find()
        for space in [vars(owner) if isinstance(owner, ModuleType) else _Attributes(owner)]
    ]


def _is_imported(package: str) -> bool:
    module = sys.modules.get(package)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _install(patcher: RedirectPatcher) -> None:
    patcher.briefly(lambda: [patcher.patch_for(builtins, "__import__", _import_statement)])
    patcher.wrap_everywhere(importlib, "import_module", _import_module)
    patcher.wrap(threading.Thread, "start", _start_thread)
    patcher.after_import("cloudpickle", _install_in_cloudpickle)
    # This one cannot be imported while the program exits.
    patcher.after_import("concurrent.futures.thread", _install_in_executors)
    for package in REDIRECTED_PACKAGES:
        patcher.after_import(package, functools.partial(_install_backend, package))


def _install_in_cloudpickle(patcher: RedirectPatcher) -> None:
    patcher.wrap_everywhere(sys.modules["cloudpickle"].cloudpickle, "subimport", _import_module)


def _install_in_executors(patcher: RedirectPatcher) -> None:
    patcher.wrap(sys.modules["concurrent.futures.thread"].ThreadPoolExecutor, "submit", _submit)


def _install_backend(package: str, patcher: RedirectPatcher) -> None:
    if install := BACKENDS.named(package).redirect:
        install(patcher)
    for notify in FOR_EVERY_PACKAGE:
        notify(package)


# Imports


def _import_statement(
    original: Function,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    # Compiled code passes an empty list, and then takes the module from `sys.modules`.
    if not level and fromlist != [] and (stand_in := _stand_in(name)):
        return stand_in if fromlist else _stand_in(name.partition(".")[0])
    return _patched(original, name, globals, locals, fromlist, level)


def _import_module(original: Function, name: str, *args: Any, **kwargs: Any) -> Any:
    return _stand_in(name) or _patched(original, name, *args, **kwargs)


def _stand_in(name: str) -> ModuleType | None:
    """What a backend gives in place of a module. It never enters `sys.modules`, which all share."""
    package = name.partition(".")[0]
    find = BACKENDS.named(package).stand_in if package in REDIRECTED_PACKAGES else None
    return find(name) if find else None


def _patched(load: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        module = load(*args, **kwargs)
    except ImportError as error:
        parts = str(error.name).split(".")
        if isinstance(error, DeviceError) or not any(map(is_cuda_extension, parts)):
            raise
        refusal = NeedsCUDACError.of(f"{error}. That extension is written in CUDA C, and so")
        refusal.name = error.name
        raise refusal from None
    if _THREAD.scopes:
        _PATCHER.catch_up()
    return module


# Threads

# The packages whose threads outlast the call that happens to start them, and run none of its code.
_KEEP_THREADS = {"gpupickle", "joblib", "tqdm", *sys.stdlib_module_names}


def _start_thread(original: Function, thread: Any) -> None:
    redirection, starter = REDIRECTION.get(), caller()
    is_pool = starter == "multiprocessing.dummy"  # a `ThreadPool`, such as joblib's
    if redirection.covers_threads and (is_pool or starter.partition(".")[0] not in _KEEP_THREADS):
        _run_inside(redirection.scoped(), thread)
    for enter in FOR_EVERY_THREAD:
        _run_inside(enter(), thread)
    original(thread)


def _run_inside(manager: contextlib.AbstractContextManager[Any], thread: Any) -> None:
    def run() -> None:
        vars(thread).pop("run", None)
        with manager:
            work()

    work, thread.run = thread.run, run


def _submit(original: Function, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An executor's threads may serve others too, so each task opens a scope for itself."""
    redirection = REDIRECTION.get()
    task = redirection.scoped()(task) if redirection.covers_threads else task
    return original(pool, task, *args, **kwargs)


_PATCHER = RedirectPatcher()
