"""Put off a whole program's scopes until it needs them.

To open them imports NumPy, which reads the environment then, and the program may yet set that.
A Python that never needs them also pays nothing.
"""

import functools
import pickle
import socket
import sys
from collections.abc import Callable
from typing import Any

from gpupickle.patching import Patcher, Scope
from gpupickle.redirecting.patcher import WAKING_PACKAGES, wrap_imports_and_threads

# What needs them besides an import or a thread. A task does, and each event loop makes two sockets.
_CALLS = [*((pickle, name) for name in ("load", "loads", "dump", "dumps")), (socket, "socketpair")]


def when_needed(open_scopes: Callable[[], None]) -> None:
    """Call a function once, just before this thread does what a scope would have a part in."""

    @functools.cache  # in a run within a run, the call that woke both goes on through each
    def wake() -> None:
        waiting.close()
        open_scopes()

    def call(owner: Any, name: str, _: object, /, *args: Any, **kwargs: Any) -> Any:
        wake()
        return getattr(owner, name)(*args, **kwargs)  # which the scopes have now patched

    def install(patcher: Patcher) -> None:
        wrap_imports_and_threads(patcher, wake)
        for place in _CALLS:
            patcher.wrap(*place, functools.partial(call, *place))

    if WAKING_PACKAGES & sys.modules.keys():
        open_scopes()
    else:
        waiting = Scope([Patcher(install)])
        waiting.open()
