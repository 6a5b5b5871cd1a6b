"""Run a whole program, its threads and worker processes included, portable and redirected."""

import atexit
import builtins
import contextlib
import importlib
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from gpupickle.imports import is_importable
from gpupickle.interop.portable import portable
from gpupickle.patching import wrap_for_good
from gpupickle.redirecting.api import redirect
from gpupickle.redirecting.scope import FOR_EVERY_THREAD
from gpupickle.unpickling.options import AUTO

# The modules whose `get_preparation_data` says what a new interpreter is to do first.
_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")
_STARTERS = ("gpupickle.", "runpy")


class Settings(NamedTuple):
    """The options of a run."""

    device: str | None = None
    pretend_gpu: bool = False

    @contextlib.contextmanager
    def scopes(self) -> Iterator[None]:
        device = AUTO if self.device is None else self.device
        with portable(device), redirect(device, pretend_gpu=self.pretend_gpu):
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles these before it imports the program, and so takes them on."""
        return cover_process, tuple(self)


def cover_process(device: str | None, pretend_gpu: bool) -> None:
    """Open the scopes until the process ends, and have all that it starts do the same.

    A forked process needs nothing, since it goes on from a thread that is inside them.
    """
    settings, stack = Settings(device, pretend_gpu), contextlib.ExitStack()
    stack.enter_context(settings.scopes())
    atexit.register(stack.close)  # so after the program's threads and its own exit handlers
    FOR_EVERY_THREAD.append(settings.scopes)

    def prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**original(*args, **kwargs), "gpupickle": settings}

    for name in filter(is_importable, _SPAWNERS):
        wrap_for_good(importlib.import_module(name), "get_preparation_data", prepare)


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


def hide_our_frames(error: BaseException) -> None:
    """Have an error's traceback begin in the program, and not in the code that started it."""
    entry = error.__traceback__
    while entry and str(entry.tb_frame.f_globals.get("__name__")).startswith(_STARTERS):
        entry = entry.tb_next
    error.__traceback__ = entry
