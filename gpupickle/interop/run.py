"""Run a whole program, its threads and the Pythons that it starts, portable and redirected.

Every such Python imports this module, so it imports nothing that needs NumPy.
"""

import atexit
import builtins
import contextlib
import importlib
import io
import json
import os
import pkgutil
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from gpupickle.errors import DeviceError
from gpupickle.imports import is_importable, is_present, ours
from gpupickle.patching import module_of, wrap_for_good
from gpupickle.redirecting.patcher import FOR_EVERY_PACKAGE, FOR_EVERY_THREAD
from gpupickle.redirecting.waiting import when_needed

# Has the settings of the run, for the Pythons that it starts. If it is empty they are left alone.
RUN_VARIABLE = "GPUPICKLE_RUN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
# The modules whose `get_preparation_data` says what a new interpreter is to do first.
_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")
_REQUIRED = ("numpy", "cloudpickle", "xxhash", "zlib_ng", "ml_dtypes")
_STARTERS = ("gpupickle.", "runpy")
_COVERED: list["Settings"] = []  # those that this process has been given, the one in force last


class Settings(NamedTuple):
    """The options of a run."""

    device: str | None = None
    pretend_gpu: bool = False

    @contextlib.contextmanager
    def scopes(self) -> Iterator[None]:
        devices = [] if self.device is None else [self.device]
        redirect = ours("redirecting.api.redirect")(*devices, pretend_gpu=self.pretend_gpu)
        with ours("interop.portable.portable_without_imports")(), redirect:
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles these before it imports the program, and so takes them on.

        That serves one whose Python ignores the environment, as under ``-E``.
        """
        return cover_process, tuple(self)


def cover_process(device: str | None, pretend_gpu: bool) -> None:
    """Have the scopes open until the process ends, and have all that it starts do the same.

    A forked process needs nothing, since it goes on from a thread that is inside them.
    """
    settings = Settings(device, pretend_gpu)
    if _COVERED[-1:] == [settings]:
        return
    if not _COVERED:
        wrap_for_good(os, "putenv", _put_variable)
        wrap_for_good(subprocess.Popen, "__init__", _start_process)
    _COVERED.append(settings)
    os.environ.update({RUN_VARIABLE: json.dumps(settings), "PYTHONPATH": _path_from(os.environ)})
    stack = contextlib.ExitStack()
    atexit.register(_close, stack)  # so after the program's threads and its own exit handlers
    when_needed(lambda: _open_scopes(settings, stack))


def _close(stack: contextlib.ExitStack) -> None:
    try:
        stack.close()
    except DeviceError as error:  # Python would ignore it, and exit with 0
        sys.stdout.flush()
        print(f"gpupickle: error: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _open_scopes(settings: Settings, stack: contextlib.ExitStack) -> None:
    FOR_EVERY_PACKAGE.append(ours("interop.portable.patch_for_good"))
    stack.enter_context(settings.scopes())
    FOR_EVERY_THREAD[:] = [settings.scopes]

    def prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**original(*args, **kwargs), "gpupickle": settings}

    for name in filter(is_importable, _SPAWNERS):
        wrap_for_good(importlib.import_module(name), "get_preparation_data", prepare)


# Other processes


def is_covered() -> bool:
    return bool(_COVERED)


def cover_child() -> None:
    """Take on the settings of the run that has started this Python, if it has all that we need."""
    if all(is_present(name, "__name__") for name in _REQUIRED):
        cover_process(*json.loads(os.environ[RUN_VARIABLE]))


def _path_from(variables: Any) -> str:
    return _with_startup(variables.get("PYTHONPATH", ""))


def _with_startup(path: Any) -> str:
    folders = os.fsdecode(path).split(os.pathsep) if path else []
    return os.pathsep.join([_STARTUP, *(folder for folder in folders if folder != _STARTUP)])


def _put_variable(original: Callable[..., None], name: Any, value: Any) -> None:
    """The program may set a path of its own for what it starts."""
    original(name, _with_startup(value) if os.fsdecode(name) == "PYTHONPATH" else value)


def _start_process(original: Callable[..., None], /, *args: Any, **options: Any) -> None:
    """Or it may give a process a whole environment."""
    if options.get("env") is not None:
        given = {os.fsdecode(name): value for name, value in options["env"].items()}
        run = {RUN_VARIABLE: os.environ.get(RUN_VARIABLE, "")}
        options["env"] = {**run, **given, "PYTHONPATH": _path_from(given)}
    original(*args, **options)


# Starting the program


def command_named(name: str) -> str | None:
    """The executable that a name stands for, unless it is a Python program at that very path."""
    if os.path.isfile(name):
        with open(name, "rb") as file:
            first = file.readline(256)
        is_shell = first.startswith(b"#!") and b"python" not in first and not name.endswith(".py")
        is_binary = b"\0" in first and not zipfile.is_zipfile(name)
        return os.path.abspath(name) if is_shell or is_binary else None
    if os.path.exists(os.path.join(name, "__main__.py")):
        return None
    # Ours come first, since the environment that has gpupickle need not have been activated.
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def run_command(path: str, arguments: Sequence[str]) -> None:
    """Become another program, such as ``torchrun`` or a shell, whose Pythons are covered."""
    if os.name == "nt":  # where nothing would wait for it
        sys.exit(subprocess.call([path, *arguments]))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores, and a shell must not
    os.execv(path, [path, *arguments])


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
    while entry and module_of(entry.tb_frame).startswith(_STARTERS):
        entry = entry.tb_next
    error.__traceback__ = entry
