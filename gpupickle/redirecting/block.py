"""The block that a thread is in: where it sends each device, and the patches that go with it."""

import builtins
import contextlib
import contextvars
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gpupickle import patching
from gpupickle.arrays.library import Library
from gpupickle.errors import DeviceError
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.placement import AUTO, BLOCK_DEVICE, REDIRECTION, Placement

Block = contextlib.AbstractContextManager[Any]

# The packages that are patched once they have been imported.
_PACKAGES = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")
_EXECUTORS = "concurrent.futures.thread"  # which cannot be imported while the program exits

# The packages whose threads outlast the call that happens to start them, and run none of its code.
_KEEP_THREADS = {"gpupickle", "joblib", "tqdm", *sys.stdlib_module_names}

_PRETEND_GPU = contextvars.ContextVar("pretend_gpu", default=False)


class NeedsGPUError(DeviceError, RuntimeError):
    """Something has no form but on a GPU. Code that probes for one expects a `RuntimeError`."""

    @classmethod
    def of(cls, what: str) -> "NeedsGPUError":
        return cls(f"{what} needs a real CUDA GPU: it has no CPU form that redirect could use")


class Redirection:
    """Where requests for devices go, in one block or in every call of one model."""

    def __init__(self, device: Any = AUTO) -> None:
        self._device = BLOCK_DEVICE.get() if device is AUTO else device
        self.placement = Placement(self._device)
        self.covers_threads = False  # whether the work that it gives to other threads enters it too

    @contextlib.contextmanager
    def block(self, pretend_gpu: bool) -> Iterator[None]:
        tokens = (
            REDIRECTION.set(self),
            _PRETEND_GPU.set(pretend_gpu),
            BLOCK_DEVICE.set(self._device),
        )
        try:
            with _PATCHER.block(), _PATCHER.on_this_thread():
                yield
        finally:
            for token in tokens:
                token.var.reset(token)

    def resume(self) -> Block:
        """The block for one call of a model, which pretends only if its caller's block does."""
        return contextlib.nullcontext() if self.is_current() else self.block(_PRETEND_GPU.get())

    def is_current(self) -> bool:
        # A thread may have been handed a copy of the context of one that is in a block.
        return REDIRECTION.get() is self and _THREAD.blocks > 0


def is_redirecting() -> bool:
    return REDIRECTION.get() is not None


def target_of(device: str, library: Library) -> str:
    """Where a request for one of a library's accelerators goes, spelled alike if it stays."""
    redirection: Redirection | None = REDIRECTION.get()
    return redirection.placement.of_value(device, library) if redirection else device


def pretends(*, except_to: tuple[str, ...] = ()) -> bool:
    """Whether the code that is asking is to be told that there is a GPU."""
    if not _PRETEND_GPU.get():
        return False
    package = module_of(calling_frame()).partition(".")[0]
    return package not in ("gpupickle", *except_to)


def calling_frame() -> FrameType:
    """The frame that called the patched function which is now running."""
    frame = sys._getframe()
    while frame.f_back and is_plumbing(frame):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_plumbing(frame: FrameType) -> bool:
    """Whether a frame is one of those that a block puts between a caller and what it calls."""
    module = module_of(frame)
    ours = module.startswith("gpupickle.") and ".redirect" in module
    return ours or frame.f_code.co_filename == patching.__file__


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks = 0
        self.entered: list[Callable[[], Block]] = []
        self.undo = contextlib.ExitStack()


_THREAD = _Thread()


class RedirectPatcher(patching.Patcher):
    """Patches each library when it has been imported, so that a block need import none."""

    def __init__(self) -> None:
        super().__init__(_install, rank=1)  # so `portable()` is given devices that are here
        self._awaited: dict[str, Callable[[RedirectPatcher], None]] = {}
        self._for_threads: list[Callable[[], Block]] = []

    def after_import(self, package: str, install: Callable[["RedirectPatcher"], None]) -> None:
        self._awaited[package] = install
        self.undo.callback(self._awaited.pop, package, None)

    def on_each_thread(self, block: Callable[[], Block]) -> None:
        """Have each thread be in `block()` for as long as it is in one of ours."""
        self._for_threads.append(block)
        self.undo.callback(self._for_threads.remove, block)

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        undo = _THREAD.undo  # kept here, or a fork would drop it and so run it in the child
        _THREAD.blocks += 1
        try:
            self.catch_up()
            yield
        finally:
            _THREAD.blocks -= 1
            if not _THREAD.blocks:
                _THREAD.entered.clear()
                undo.close()

    def catch_up(self) -> None:
        """Patch the libraries that have been imported since this was last called."""
        for package in filter(_is_imported, list(self._awaited)):
            with patching.LOCK:
                if install := self._awaited.pop(package, None):
                    install(self)
        for block in self._for_threads:
            if block not in _THREAD.entered:
                _THREAD.entered.append(block)
                _THREAD.undo.enter_context(block())


def _is_imported(package: str) -> bool:
    module = sys.modules.get(package)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _install(patcher: RedirectPatcher) -> None:
    patcher.wrap(builtins, "__import__", _import)
    patcher.wrap_everywhere(importlib, "import_module", _import)
    for package in _PACKAGES:
        patcher.after_import(package, functools.partial(_install_backend, package))
    patcher.wrap(threading.Thread, "start", _start_thread)
    patcher.after_import(_EXECUTORS, _install_in_executors)
    _install_backend("cupy", patcher)  # at once, since it may be needed for the import itself


def _install_in_executors(patcher: RedirectPatcher) -> None:
    patcher.wrap(sys.modules[_EXECUTORS].ThreadPoolExecutor, "submit", _submit)


def _install_backend(package: str, patcher: RedirectPatcher) -> None:
    if install := BACKENDS.named(package).redirect:
        install(patcher)


def _import(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    if _THREAD.blocks:
        _PATCHER.catch_up()
    return module


def start_inside(block: Callable[[], Block], start: Callable[[Any], None], thread: Any) -> None:
    """Start a thread, which does its work inside `block()`."""

    def run() -> None:
        vars(thread).pop("run", None)
        with block():
            work()

    work, thread.run = thread.run, run
    start(thread)


def _start_thread(original: Callable[[Any], None], thread: Any) -> None:
    redirection, starter = REDIRECTION.get(), module_of(calling_frame())
    is_pool = starter == "multiprocessing.dummy"  # a `ThreadPool`, such as joblib's
    if redirection.covers_threads and (is_pool or starter.partition(".")[0] not in _KEEP_THREADS):
        start_inside(functools.partial(redirection.block, _PRETEND_GPU.get()), original, thread)
    else:
        original(thread)


def _submit(
    original: Callable[..., Any], pool: Any, task: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """An executor's threads may serve others too, so each task enters the block for itself."""
    redirection, pretend_gpu = REDIRECTION.get(), _PRETEND_GPU.get()
    if not redirection.covers_threads:
        return original(pool, task, *args, **kwargs)

    def run() -> Any:
        with redirection.block(pretend_gpu):
            return task(*args, **kwargs)

    return original(pool, run)


_PATCHER = RedirectPatcher()
