"""Pause garbage collection while many lasting objects are made."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def gc_paused(function: Callable[P, T]) -> Callable[P, T]:
    """Pause garbage collection in a function. Its scans free nothing, and take a third of a save.

    Whichever pause switched it off switches it on again. So there is no count for threads to
    share, or for Ctrl-C to leave wrong. Nor is there an `__exit__` for Ctrl-C to skip.
    """

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused
