"""Keep Python's cycle collector from running while many lasting objects are made."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """It would find nothing, but search torch's whole heap: a third of the time of a save.

    Of several threads, only the one that paused it resumes it.
    """
    was_running = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_running:
            gc.enable()
