"""Write saves in the order in which they were made, whether now or in the background."""

import concurrent.futures
import contextlib
import functools
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpupickle.arrays.payloads import Packing
from gpupickle.errors import warn
from gpupickle.files.open import File
from gpupickle.format.writer import Fetch
from gpupickle.saving.snapshot import Snapshot
from gpupickle.threads import THREAD_NAME

Write = Callable[[File, Fetch, bool], None]  # (file, its payloads, whether on one thread)


class Pending(concurrent.futures.Future[None]):
    """A save in the background. Given to `dump` as the file, it becomes that save's future."""

    def __init__(self, file: File) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.file = file

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _queue.unheard.pop(self, None)
        return error


@dataclass
class _Queue:
    lock: Any = field(default_factory=threading.RLock)  # a signal's handler may save too
    last: list[Pending] = field(default_factory=list)  # those that may still be writing
    unheard: dict[Pending, BaseException] = field(default_factory=dict)  # nobody asked for these


_queue = _Queue()


def write_in_turn(file: File | Pending, packing: Packing, write: Write) -> None:
    """Write a file once no earlier save can land on top of it, or start a `Pending` one."""
    if isinstance(file, Pending):
        _start(file, packing, write)
        return
    earlier = [save for save in _queue.last if not save.done()]
    concurrent.futures.wait([save for save in earlier if _name(save.file) == _name(file)])
    write(file, packing.fetch, packing.ordered)


def _name(file: File) -> object:
    """What two ways to name one file have in common: a path and a URL, or a link and its end."""
    if isinstance(file, str | os.PathLike):
        return os.path.basename(os.path.realpath(file))
    return id(file)


def _start(save: Pending, packing: Packing, write: Write) -> None:
    with _queue.lock:
        _wait()  # so that there is one copy at a time
        snapshot = Snapshot(packing)
        previous = _queue.last
        earlier = [each for each in previous if not each.done()]  # from a signal's handler
        run = functools.partial(_run, save, earlier, snapshot, write)
        if threading.main_thread().is_alive():
            _watch_process()
            threading.Thread(target=run, name=THREAD_NAME, daemon=False).start()
            _queue.last = [*earlier, save]
        else:  # at exit, when nothing would wait for a thread
            run()
            _finish()
    for failed in previous:
        if error := _queue.unheard.get(failed):
            warn(f"the background save to {failed.file} failed: {error!r}")


def _run(save: Pending, earlier: list[Pending], snapshot: Snapshot, write: Write) -> None:
    try:
        with contextlib.closing(snapshot):
            concurrent.futures.wait(earlier)
            write(save.file, snapshot.fetch, True)  # more threads would slow the training
    except BaseException as error:
        _queue.unheard[save] = error
        save.set_exception(error)
    else:
        save.set_result(None)


@functools.cache
def _watch_process() -> None:
    """Have the program wait for its saves at exit, and a forked child forget them.

    `atexit` comes too late for an upload, which needs the thread pools, and never in a child of
    `multiprocessing`. These handlers run last first, so the pools' own must be there already.
    """
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_queue.__init__)  # type: ignore[misc]


def _wait() -> None:
    concurrent.futures.wait(_queue.last)


def _finish() -> None:
    """Wait, and print each failure that nobody asked for. Warnings may be switched off."""
    _wait()
    for save, error in list(_queue.unheard.items()):
        print(f"gpupickle: the background save to {save.file} failed", file=sys.stderr)
        traceback.print_exception(error)
    _queue.unheard.clear()
