"""Pause garbage collection while many lasting objects are made."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()
_pauses: list[bool] = []  # for each pause in force, whether collection was on when it began


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection until the last thread that paused it is done.

    It frees nothing here, and scanning torch's objects takes a third of a save.
    """
    with _LOCK:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _LOCK:
            if _pauses.pop():
                gc.enable()
