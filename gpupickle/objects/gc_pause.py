"""Pause garbage collection while many lasting objects are made."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection. It frees nothing here, and its scans take a third of a save.

    Whichever pause switched it off switches it on again. So there is no count for threads to
    share, or for Ctrl-C to leave wrong.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
