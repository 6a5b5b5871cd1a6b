"""Tell this package's threads from the program's."""

import threading

THREAD_NAME = "gpupickle"  # of every thread that this package starts


def in_own_thread() -> bool:
    """Whether this package started the current thread, so that its state is ours to change."""
    return threading.current_thread().name == THREAD_NAME
