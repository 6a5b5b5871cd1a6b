"""Change other libraries for the length of a block, and for that block's thread alone."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Patcher:
    """A set of patches. They stand while any thread is in a block, and act only within one."""

    def __init__(self, install: Callable[["Patcher"], None]) -> None:
        self.undo = contextlib.ExitStack()
        self._install = install
        self._inside = contextvars.ContextVar("inside", default=False)
        self._lock = threading.RLock()
        self._blocks = 0

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Install the patches if this is the first block, and undo them after the last."""
        inside = self._inside.set(True)
        try:
            with self._lock:
                self._blocks += 1
                if self._blocks == 1:
                    self._install(self)
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self.undo.close()
            self._inside.reset(inside)

    def is_active(self) -> bool:
        """Whether this thread is in a block."""
        return self._inside.get()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Inside a block, call `wrapper(original, ...)` in place of a module's function."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self.is_active():
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, wrapped)
        self.undo.callback(setattr, owner, name, original)
