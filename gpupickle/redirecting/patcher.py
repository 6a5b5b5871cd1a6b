"""Put a redirect's patches in and take them out. This alone wraps imports and threads.

A run uses those wrappers from its start, so it imports nothing that needs NumPy.
"""

import builtins
import contextlib
import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from gpupickle.errors import DeviceError, NeedsCUDACError
from gpupickle.imports import LOCK, imported, ours
from gpupickle.packages import REDIRECTED_PACKAGES, is_cuda_extension
from gpupickle.patching import PLUMBING, REDIRECTION, Patcher, caller, own_attribute, unwind
from gpupickle.redirecting.aliases import Alias, state_of_imports

Function = Callable[..., Any]
Enter = Callable[[], contextlib.AbstractContextManager[Any]]
Wake = Callable[[], None] | None
Finder = Callable[[], list[Alias]]
Swap = tuple[Any, str, Any, Any]  # a namespace, a name, its value and the patch

PLUMBING.add(__name__.rpartition(".")[0])

# What each thread that is started from a scope does its work in, if a whole program is redirected.
FOR_EVERY_THREAD: list[Enter] = []
# What is then called with the name of each redirected package, once it has been imported.
FOR_EVERY_PACKAGE: list[Callable[[str], None]] = []
# The packages that need a run's scopes: those with a part in one, and one that makes event loops.
WAKING_PACKAGES = {"numpy", "cloudpickle", "joblib", "uvloop", *REDIRECTED_PACKAGES}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: set[object] = set()
        self.undo: list[Callable[[], object]] = []
        self.checks: list[Callable[[], None]] = []
        self.is_installing = False


_THREAD = _Thread()


def is_in_scope() -> bool:
    """Whether this thread has the patches. Unlike a context variable, a compiler can trace it."""
    return bool(_THREAD.scopes)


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
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._brief: tuple[Finder, ...] = ()
        self._swapped: list[Swap] | None = None  # while any thread is in a scope

    def briefly(self, find: Finder) -> None:
        """Set each (owner, name, value) that `find()` gives, but only while a scope is open."""
        self.undo.append(functools.partial(setattr, self, "_brief", self._brief))
        self._brief += (find,)
        if self._swapped is not None:
            self._swap(_swaps([find]))

    def wrap_briefly(self, module: Any, name: str, wrapper: Function) -> None:
        """Like `wrap`, but only while a scope is open. This can wrap calls of a compiled class."""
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

    def _planned(self, redirection: Any) -> list[Swap]:
        """The brief patches. To find them is slow, so a model's calls share what one has found."""
        script = getattr(sys.modules.get("__main__"), "__dict__", ())
        state = self._brief, state_of_imports(), len(script)
        if redirection.plan[0] != state:
            redirection.plan = state, _swaps(self._brief)
        swaps: list[Swap] = redirection.plan[1]
        return swaps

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


def wrap_imports_and_threads(patcher: Patcher, wake: Wake = None) -> None:
    """Have imports and new threads follow the scopes. A run that has put those off gives `wake`."""
    wrap = patcher.wrap_briefly if isinstance(patcher, RedirectPatcher) else patcher.wrap
    wrap(builtins, "__import__", functools.partial(_import_statement, wake))
    patcher.wrap_everywhere(importlib, "import_module", functools.partial(_import_module, wake))
    patcher.wrap(threading.Thread, "start", functools.partial(_start_thread, wake))


def _install(patcher: RedirectPatcher) -> None:
    wrap_imports_and_threads(patcher)
    patcher.after_import("cloudpickle", _install_in_cloudpickle)
    # This one cannot be imported while the program exits.
    patcher.after_import("concurrent.futures.thread", _install_in_executors)
    for package in REDIRECTED_PACKAGES:
        patcher.after_import(package, functools.partial(_install_backend, package))


def _install_in_cloudpickle(patcher: RedirectPatcher) -> None:
    module = sys.modules["cloudpickle"].cloudpickle
    patcher.wrap_everywhere(module, "subimport", functools.partial(_import_module, None))


def _install_in_executors(patcher: RedirectPatcher) -> None:
    patcher.wrap(sys.modules["concurrent.futures.thread"].ThreadPoolExecutor, "submit", _submit)


def _install_backend(package: str, patcher: RedirectPatcher) -> None:
    if install := ours("registry.BACKENDS").named(package).redirect:
        install(patcher)
    for notify in FOR_EVERY_PACKAGE:
        notify(package)


# Imports


def _import_statement(
    wake: Wake,
    original: Function,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    if wake and not level and _needs_scopes(name):
        wake()
    # Compiled code passes an empty list, and then takes the module from `sys.modules`.
    if not level and fromlist != [] and (stand_in := _stand_in(name)):
        return stand_in if fromlist else _stand_in(name.partition(".")[0])
    return _patched(original, name, globals, locals, fromlist, level)


def _import_module(wake: Wake, original: Function, name: str, *args: Any, **kwargs: Any) -> Any:
    if wake and _needs_scopes(name):
        wake()
    return _stand_in(name) or _patched(original, name, *args, **kwargs)


def _needs_scopes(module: str) -> bool:
    package, is_ours = module.partition(".")[0], module.startswith("gpupickle.")
    return is_ours or package in WAKING_PACKAGES or is_cuda_extension(package)


def _stand_in(name: str) -> ModuleType | None:
    """What a backend gives in place of a module. It never enters `sys.modules`, which all share."""
    package = name.partition(".")[0]
    find = package in REDIRECTED_PACKAGES and ours("registry.BACKENDS").named(package).stand_in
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
        PATCHER.catch_up()
    return module


# Threads

# The packages whose threads outlast the call that happens to start them, and run none of its code.
_KEEP_THREADS = {"gpupickle", "joblib", "tqdm", *sys.stdlib_module_names}


def _start_thread(wake: Wake, original: Function, thread: Any) -> None:
    if wake:
        wake()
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


PATCHER = RedirectPatcher()
