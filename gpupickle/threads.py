"""Tell this package's threads from the program's."""

import threading

THREAD_NAME = "gpupickle"  # begins the name of every thread that this package starts


def in_own_thread() -> bool:
    """Whether this package started the current thread, so that its state is ours to change."""
    return threading.current_thread().name.startswith(THREAD_NAME)
