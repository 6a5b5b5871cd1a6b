"""Work through a file's runs on a few threads, each with a staging buffer of its own."""

import contextlib
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from gpupickle.files.progress import Progress
from gpupickle.format.framing import Run

T = TypeVar("T")

THREAD_NAME = "gpupickle"  # of every thread that this package starts
_MAX_THREADS = 8  # more gain nothing: memory bandwidth is the limit by then
_RUNS_PER_THREAD = 2


class Stage(NamedTuple):
    """A reusable buffer, as Python and as C see it."""

    view: memoryview
    address: int

    @classmethod
    def allocate(cls, nbytes: int) -> "Stage":
        buffer = bytearray(nbytes or 1)
        return cls(memoryview(buffer), ctypes.addressof(ctypes.c_char.from_buffer(buffer)))


def in_own_thread() -> bool:
    """Whether this package started the current thread, so that its state is ours to change."""
    return threading.current_thread().name == THREAD_NAME


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_runs(
    work: Callable[[Run, Stage], list[T]],
    runs: Sequence[Run],
    *,
    threaded: bool,
    staged: bool = True,
    progress: Progress | None = None,
) -> list[T]:
    """Apply `work` to each run and join the results in order. No thread outlives the call.

    Unless it is `staged`, the work gets a buffer with no room in it.
    """
    results: list[list[T]] = [[] for _ in runs]
    failures: list[BaseException] = []
    largest = max((run.nbytes for run in runs if staged), default=0)

    def take_turns(own: deque[int]) -> None:
        try:
            stage = Stage.allocate(largest)
            for number in _claims(own, shares):
                if failures:
                    return
                results[number] = work(runs[number], stage)
                if progress:
                    progress(runs[number].nbytes)
        except BaseException as error:
            failures.append(error)

    count = _thread_count(runs) if threaded else 1
    shares = [
        deque(range(len(runs) * i // count, len(runs) * (i + 1) // count)) for i in range(count)
    ]
    helpers = []
    try:
        for share in shares[1:]:
            helpers.append(threading.Thread(target=take_turns, args=(share,), name=THREAD_NAME))
            try:
                helpers[-1].start()
            except RuntimeError:  # no thread to be had, as when the interpreter is shutting down
                take_turns(share)
        take_turns(shares[0])
        _join(helpers)
    except BaseException as error:  # Ctrl-C: the helpers must let go of the file before it closes
        failures.insert(0, error)
        _join(helpers)
    if failures:
        raise failures[0]
    return [result for group in results for result in group]


def _claims(own: deque[int], shares: list[deque[int]]) -> Iterator[int]:
    """A thread's own runs in order; then, so that all finish together, the last of the others'."""
    for take in (own.popleft, *(share.pop for share in shares)):
        with contextlib.suppress(IndexError):
            while True:
                yield take()


def _thread_count(runs: Sequence[Run]) -> int:
    """Runs of many small pieces are mostly Python's work, which threads would only fight over."""
    bulky = sum(len(run.pieces) < 64 for run in runs)
    return max(1, min(_cores(), _MAX_THREADS, bulky // _RUNS_PER_THREAD))


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()
