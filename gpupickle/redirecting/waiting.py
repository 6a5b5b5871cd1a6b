"""Put off a whole program's scopes until it needs them.

To open them imports NumPy, which reads the environment then, and the program may yet set that.
A Python that never needs them also pays nothing. The patches here change no call: the first of
them to be reached takes them all out, and only `scope` then wraps threads and imports.
"""

import builtins
import functools
import importlib
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from gpupickle.packages import REDIRECTED_PACKAGES, is_cuda_extension
from gpupickle.patching import Patcher, Scope

Function = Callable[..., Any]

_PACKAGES = {"numpy", "cloudpickle", "joblib", "uvloop", *REDIRECTED_PACKAGES}
_IMPORTERS = [(builtins, "__import__"), (importlib, "import_module")]
# A thread must find the scopes open, and so must a task. Each event loop makes a pair of sockets.
_CALLS = [
    *((pickle, name) for name in ("load", "loads", "dump", "dumps")),
    (threading.Thread, "start"),
    (socket, "socketpair"),
]


def when_needed(open_scopes: Callable[[], None]) -> None:
    """Call a function once, just before this thread does what a scope would have a part in."""

    def begin(owner: Any, attribute: str, _: Function, /, *args: Any, **kwargs: Any) -> Any:
        waiting.close()
        open_scopes()
        return getattr(owner, attribute)(*args, **kwargs)  # which the scopes have now patched

    def importing(wake: Function, original: Function, /, name: str, *args: Any, **kw: Any) -> Any:
        is_relative = kw.get("level") or (len(args) == 4 and args[3])
        if not is_relative and _is_concerned(name):
            return wake(original, name, *args, **kw)
        return original(name, *args, **kw)

    def install(patcher: Patcher) -> None:
        for place in _CALLS:
            patcher.wrap(*place, functools.partial(begin, *place))
        for place in _IMPORTERS:
            patcher.wrap(*place, functools.partial(importing, functools.partial(begin, *place)))

    if _PACKAGES & sys.modules.keys():
        open_scopes()
    else:
        waiting = Scope([Patcher(install)])
        waiting.open()


def _is_concerned(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _PACKAGES or is_cuda_extension(package) or module.startswith("gpupickle.")
