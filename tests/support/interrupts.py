"""Ctrl-C at a chosen step. A real signal seldom hits a narrow gap."""

import contextlib
import itertools
import sys


def is_interrupted(action, moment, step="line", package="gpupickle"):
    """Run `action`, with Ctrl-C at a package's `moment`th "line" or "call", if it gets so far."""
    steps, tracer = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(package):
            return None
        if event == step and next(steps) == moment:
            raise KeyboardInterrupt
        return trace

    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(tracer)
    return next(steps) > moment
