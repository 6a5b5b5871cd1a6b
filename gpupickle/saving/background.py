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

from gpupickle.arrays.memory import bytes_at
from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.pinned import HostBuffer
from gpupickle.errors import warn
from gpupickle.files.open import BACKGROUND_SAVES, File, saves_to
from gpupickle.format.framing import Run, payload_starts, plan
from gpupickle.format.workers import THREAD_NAME, Stage, Workers, map_runs
from gpupickle.format.writer import Fetch
from gpupickle.imports import imported

KEPT_SECONDS = 60 * 60  # for which a buffer waits for the next save

Write = Callable[[File, Fetch, bool], None]  # (file, its payloads, whether on one thread)


class Pending(concurrent.futures.Future[None]):
    """A save in the background. It stands for the file, and is that save's future."""

    def __init__(self, file: File) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.file = file
        self.is_printed = self._has_warned = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _queue.unheard.pop(self, None)
        return error

    def wait_and_warn(self) -> None:
        """Wait for the save, and warn once if it has failed and the program has not asked."""
        error = super().exception()
        if self in _queue.unheard and not self._has_warned:
            self._has_warned = True
            warn(f"the background save to {self.file} failed: {error!r}")


@dataclass
class _Queue:
    lock: Any = field(default_factory=threading.RLock)  # a signal's handler may save too
    unheard: dict[Pending, BaseException] = field(default_factory=dict)  # nobody asked for these
    spares: list[tuple[HostBuffer, threading.Timer]] = field(default_factory=list)


_queue = _Queue()


def write_in_turn(file: File | Pending, packing: Packing, write: Write) -> None:
    """Write a file once no earlier save can land on top of it, or start a `Pending` one."""
    if isinstance(file, Pending):
        _start(file, packing, write)
    else:
        concurrent.futures.wait(saves_to(file))
        write(file, packing.fetch, packing.ordered)


def _start(save: Pending, packing: Packing, write: Write) -> None:
    with _queue.lock:
        concurrent.futures.wait(BACKGROUND_SAVES)  # so that there is one copy at a time
        snapshot = _Snapshot(packing)
        previous = BACKGROUND_SAVES.copy()
        earlier = [each for each in previous if not each.done()]  # from a signal's handler
        try:
            _watch_process()
            (workers := Workers()).submit(_run, save, earlier, snapshot, write)
        except RuntimeError:  # there is no thread to be had, as at exit
            _run(save, earlier, snapshot, write)
            _finish()
        else:
            BACKGROUND_SAVES[:] = *earlier, save
            workers.close(wait=False)
    for each in previous:
        each.wait_and_warn()


def _run(save: Pending, earlier: list[Pending], snapshot: "_Snapshot", write: Write) -> None:
    try:
        with contextlib.closing(snapshot):
            concurrent.futures.wait(earlier)
            write(save.file, snapshot.fetch, True)  # more threads would slow the training
    except BaseException as error:
        _queue.unheard[save] = error
        save.set_exception(error)
    else:
        save.set_result(None)


# The copy


class _Snapshot:
    """The payloads as they are now. `fetch` reads them, and holds no live array."""

    def __init__(self, packing: Packing) -> None:
        runs, nbytes = plan((payload.nbytes for payload in packing.payloads), 0)
        self._buffer = _spare_or_new(nbytes)
        self._buffer.pin_for(packing.memories)
        base = self._buffer.address

        def copy(run: Run, _: Stage) -> list[None]:
            for payload, begin, size, at, _lead_in in run.pieces:
                packing.fetch(payload, begin, base + run.start + at, size)
            return []

        map_runs(copy, runs, threaded=not packing.ordered)
        self._starts = payload_starts(runs)

    def close(self) -> None:
        """Keep the buffer for the next save, and give it back if none comes in time.

        A pool's thread cannot do the waiting, since the program would wait for it at exit.
        """
        timer = threading.Timer(KEPT_SECONDS, _queue.spares.clear)
        timer.name, timer.daemon = THREAD_NAME, True
        _queue.spares.append((self._buffer, timer))
        del self._buffer
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            timer.start()

    def fetch(self, payload: int, start: int, address: int, nbytes: int) -> None:
        # `memmove` would let go of the GIL, and wait for it behind training for every piece.
        start += self._starts[payload]
        bytes_at(address, nbytes).data[:] = self._buffer.bytes.data[start : start + nbytes]


def _spare_or_new(nbytes: int) -> HostBuffer:
    with contextlib.suppress(IndexError):
        buffer, timer = _queue.spares.pop()
        timer.cancel()
        if buffer.bytes.nbytes >= nbytes:
            return buffer
        del buffer  # before the next is made
    return HostBuffer(nbytes + nbytes // 64 + 1)  # room for a history that grows


# The end of the process


@functools.cache
def _watch_process() -> None:
    """Have the program wait for its saves at exit, and a forked child forget them.

    `atexit` comes too late for an upload, which needs the thread pools, and never in a child of
    `multiprocessing`. These handlers run last first, so the pools' own must be there already.
    """
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=BACKGROUND_SAVES.clear)
        os.register_at_fork(after_in_child=_queue.__init__)  # type: ignore[misc]


def _finish() -> None:
    """Wait, and print each failure that nobody asked for. Warnings may be switched off."""
    concurrent.futures.wait(BACKGROUND_SAVES)
    _FailingExit.install()
    for save, error in list(_queue.unheard.items()):
        if not save.is_printed:
            save.is_printed = True
            print(f"gpupickle: the background save to {save.file} failed", file=sys.stderr)
            traceback.print_exception(error)


class _FailingExit:
    """Standard error, whose last flush fails if there is still a failure that nobody asked for.

    Python then ends as usual, but with status 120. An exit handler has no other say in the status,
    short of `os._exit`, which would lose other handlers' work and what open files have buffered.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._has_failed = False

    @classmethod
    def install(cls) -> None:
        if _queue.unheard and not isinstance(sys.stderr, cls):
            sys.stderr = cls(sys.stderr)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if _queue.unheard and _is_last_flush() and not self._has_failed:
            self._has_failed = True
            raise OSError("a background save failed")

    def __del__(self) -> None:
        if not self._has_failed:  # an exit handler has put another stream in its place
            self.install()


def _is_last_flush() -> bool:
    """A child of `multiprocessing` flushes once its threads have ended, and may never finalize."""
    parent = imported("multiprocessing", "parent_process")
    if parent and parent():
        return threading.current_thread() is threading.main_thread()
    return sys.is_finalizing()
