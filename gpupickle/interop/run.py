"""Run a whole program, its threads and worker processes included, portable and redirected."""

import atexit
import builtins
import contextlib
import functools
import importlib
import io
import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from gpupickle.imports import is_importable
from gpupickle.interop.portable import portable
from gpupickle.redirecting import redirect
from gpupickle.redirecting.block import is_plumbing, module_of, start_inside
from gpupickle.unpickling.placement import AUTO

# The modules whose `get_preparation_data` says what a new interpreter is to do first.
_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")


class Settings(NamedTuple):
    """The options of a run."""

    device: str | None = None
    pretend_gpu: bool = False

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        device = AUTO if self.device is None else self.device
        with portable(device), redirect(device, pretend_gpu=self.pretend_gpu):
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles these before it imports the program, and so takes them on."""
        return cover_process, tuple(self)


def cover_process(device: str | None, pretend_gpu: bool) -> None:
    """Enter the blocks until the process ends, and have all that it starts do the same.

    A forked process needs nothing, since it goes on from a thread that is inside them.
    """
    settings, stack = Settings(device, pretend_gpu), contextlib.ExitStack()
    stack.enter_context(settings.block())
    atexit.register(stack.close)  # so after the program's threads and its own exit handlers
    _cover_threads(settings)
    for name in filter(is_importable, _SPAWNERS):
        _cover_spawned(importlib.import_module(name), settings)


def _cover_threads(settings: Settings) -> None:
    start, excepthook = threading.Thread.start, threading.excepthook

    @functools.wraps(start)
    def start_covered(thread: Any) -> None:
        start_inside(settings.block, start, thread)

    def report(failure: Any) -> None:
        hide_our_frames(failure.exc_value)
        traceback = failure.exc_value.__traceback__
        excepthook(threading.ExceptHookArgs((*failure[:2], traceback, failure.thread)))

    threading.Thread.start = start_covered  # type: ignore[method-assign,assignment]
    threading.excepthook = report


def _cover_spawned(spawner: Any, settings: Settings) -> None:
    prepare = spawner.get_preparation_data
    spawner.get_preparation_data = lambda *a, **k: {**prepare(*a, **k), "gpupickle": settings}


def run_module(name: str, arguments: Sequence[str]) -> None:
    """Do what ``python -m`` does."""
    _become_main(["-m", *arguments], os.getcwd())
    _run_module_as_main(name)


def run_script(path: str, arguments: Sequence[str]) -> None:
    """Do what ``python`` does with a file, or with a folder or archive that has a `__main__`."""
    if pkgutil.get_importer(path) is not None:
        _become_main([path, *arguments], os.path.abspath(path))
        _run_module_as_main("__main__", alter_argv=False)
        return
    main = _become_main([path, *arguments], os.path.dirname(os.path.realpath(path)))
    file = os.path.abspath(path)
    vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    with io.open_code(file) as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    exec(code, vars(main))


# What `python` itself calls. The public functions take `__main__` away when they return, though
# the program's threads and exit handlers may still need it.
_run_module_as_main: Callable[..., Any] = runpy._run_module_as_main  # type: ignore[attr-defined]


def _become_main(argv: list[str], folder: str) -> ModuleType:
    sys.argv[:] = argv
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [folder]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    return main


def hide_our_frames(error: BaseException | None) -> None:
    """Leave in an error's traceback, and in those of its causes, what plain Python would show."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if error is not None and id(error) not in seen:
            seen.add(id(error))
            error.__traceback__ = _without_our_frames(error.__traceback__)
            pending += [error.__cause__, error.__context__]


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry is not None:
        frame = entry.tb_frame
        module = module_of(frame)
        if frame.f_code.co_name == "handle_torch_function":  # its caller is then called again
            del kept[-1:]
        elif not is_plumbing(frame) and module.partition(".")[0] not in ("gpupickle", "runpy"):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry
