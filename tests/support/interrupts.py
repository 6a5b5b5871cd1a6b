"""Ctrl-C at a chosen step. A real signal seldom hits a narrow gap."""

import contextlib
import gc
import itertools
import sys
import warnings


def is_interrupted(action, moment, step="line", package="gpupickle"):
    """Run `action`, with Ctrl-C at a package's `moment`th "line" or "call", if it gets so far."""
    steps, tracer = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(package):
            return None
        if event == step and next(steps) == moment:
            raise KeyboardInterrupt
        return trace if step == "line" else None

    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(tracer)
    return next(steps) > moment


@contextlib.contextmanager
def keeping_interrupts(action):
    """Yield `action`, made to keep its errors as a notebook does, so that no finalizer runs."""
    kept = []

    def run():
        try:
            action()
        except KeyboardInterrupt as error:
            kept.append(error)

    try:
        yield run
    finally:
        with warnings.catch_warnings():  # or a later test would hear of the files that they hold
            warnings.simplefilter("ignore", ResourceWarning)
            kept.clear()
            gc.collect()
