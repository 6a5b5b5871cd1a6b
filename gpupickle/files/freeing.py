"""Free a replaced file in the background.

Whoever lets go of a file last waits while its blocks are freed. That can take a third as long as
writing them did, and the new file is safe by then.
"""

import contextlib
import io
import os
import sys
import threading
import weakref
from collections.abc import Iterator

from gpupickle.threads import THREAD_NAME

_LARGE = 16 << 20  # a smaller file is freed in a few milliseconds

_held: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class _Closer(threading.Thread):
    """A thread that lets go of one file."""


@contextlib.contextmanager
def freed_later(path: str) -> Iterator[None]:
    """Hold a large file while the block replaces it, and then let go of it on another thread."""
    held = _hold(path)
    if held is None:
        yield
        return
    try:
        _held.add(held)
        yield
        _close_later(held)
    except BaseException:
        held.close()
        raise


def wait_until_freed() -> None:
    """Wait until the disk has the space of each replaced file back."""
    for thread in threading.enumerate():
        if isinstance(thread, _Closer) and thread.is_alive():
            thread.join()


def _close_later(file: io.FileIO) -> None:
    try:
        _Closer(target=file.close, name=THREAD_NAME, daemon=True).start()
    except RuntimeError:  # no thread is to be had, as when the interpreter is shutting down
        file.close()


def _hold(path: str) -> io.FileIO | None:
    """A handle that keeps a large file from being freed, if that does no harm.

    Only a local disk under Linux will do. Windows refuses to replace a file that is held, and NFS
    first moves it aside, so that for a moment no file has the name.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if status.st_size >= _LARGE and os.major(status.st_dev):  # 0 means no block device
                return io.FileIO(path, opener=lambda path, _: os.open(path, os.O_PATH))
    return None


def _let_go_in_child() -> None:
    """Close the handles that a fork copied, or they would keep the space while the child lived.

    The parent cannot wait for its threads in place of this: a fork holds locks that they may need.
    """
    for file in list(_held):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
