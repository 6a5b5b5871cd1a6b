"""Work through a file's runs on a few threads, each with a staging buffer of its own."""

import contextlib
import ctypes
import functools
import itertools
import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from gpupickle.files.progress import Progress
from gpupickle.format.framing import PIECE, Run

T = TypeVar("T")

_MAX_THREADS = 8  # more gain nothing: memory bandwidth is the limit by then
_RUNS_PER_THREAD = 2
SHORTEST_RUN = PIECE // 4  # that is worth handing to another thread
THREAD_NAME = "gpupickle"  # begins the name of every thread that this package starts


def in_own_thread() -> bool:
    """Whether this package started the current thread, so that its state is ours to change."""
    return threading.current_thread().name.startswith(THREAD_NAME)


class Stage(NamedTuple):
    """A reusable buffer, as Python and as C see it."""

    view: memoryview
    address: int

    @classmethod
    def allocate(cls, nbytes: int) -> "Stage":
        buffer = bytearray(nbytes or 1)
        return cls(memoryview(buffer), ctypes.addressof(ctypes.c_char.from_buffer(buffer)))


def equal_runs(nbytes: int) -> list[Run]:
    """Cut some bytes into as few runs as keep every thread busy, none longer than a piece.

    After each run a thread may sleep until it gets the GIL, and a virtual core is slow to wake.
    """
    threads = _most_threads()
    count = threads * max(math.ceil(nbytes / PIECE / threads), _RUNS_PER_THREAD)
    step = max(math.ceil(nbytes / count), SHORTEST_RUN)
    return [Run(at, min(step, nbytes - at), []) for at in range(0, nbytes, step)]


def _most_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Helper threads that are started when first needed, and end with the block."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def map_runs(
        self,
        work: Callable[[Run, Stage], list[T]],
        runs: Sequence[Run],
        *,
        threaded: bool,
        staged: bool = True,
        progress: Progress | None = None,
    ) -> list[T]:
        """Apply `work` to each run and join the results in order.

        Unless it is `staged`, the work gets a buffer with no room in it.
        """
        results: list[list[T]] = [[] for _ in runs]
        failures: list[BaseException] = []
        largest = max((run.nbytes for run in runs if staged), default=0)
        count = _thread_count(runs) if threaded else 1
        bounds = itertools.pairwise(len(runs) * turn // count for turn in range(count + 1))
        shares = [deque(range(*bound)) for bound in bounds]
        at_work = [threading.Lock() for _ in shares]

        def take_turns(own: int) -> None:
            with at_work[own]:
                try:
                    stage = Stage.allocate(largest)
                    for number in _claims(shares[own], shares):
                        if failures:
                            return
                        results[number] = work(runs[number], stage)
                        if progress:
                            progress(runs[number].nbytes)
                except BaseException as error:
                    failures.append(error)

        try:
            self._hand_out([functools.partial(take_turns, own) for own in range(1, count)])
            take_turns(0)
            _wait_for(at_work)  # a helper that comes after this finds nothing left to do
        except BaseException as error:  # Ctrl-C: the helpers must let go of the file first
            failures.insert(0, error)
            _wait_for(at_work)
        if failures:
            raise failures[0]
        return [result for group in results for result in group]

    def _hand_out(self, jobs: list[Callable[[], None]]) -> None:
        # There may be no thread to be had, as when the interpreter is shutting down.
        with contextlib.suppress(RuntimeError):
            for number, job in enumerate(jobs):
                if number == len(self._threads):
                    # A daemon, or a Ctrl-C that skipped `__exit__` would hang the program's end.
                    thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
                    self._threads.append(thread)
                    thread.start()
                self._jobs.put(job)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # which holds the arrays that it filled
        self._jobs.put(None)  # for the next thread


def map_runs(
    work: Callable[[Run, Stage], list[T]],
    runs: Sequence[Run],
    *,
    threaded: bool,
    progress: Progress | None = None,
) -> list[T]:
    """`Workers.map_runs`, on threads that do not outlive the call."""
    with Workers() as workers:
        return workers.map_runs(work, runs, threaded=threaded, progress=progress)


def _claims(own: deque[int], shares: list[deque[int]]) -> Iterator[int]:
    """A thread's own runs in order; then, so that all finish together, the last of the others'."""
    for take in (own.popleft, *(share.pop for share in shares)):
        with contextlib.suppress(IndexError):
            while True:
                yield take()


def _thread_count(runs: Sequence[Run]) -> int:
    """Runs of many small pieces are mostly Python's work, which threads would only fight over."""
    bulky = sum(len(run.pieces) < 64 for run in runs)
    return max(1, min(_most_threads(), bulky // _RUNS_PER_THREAD))


def _wait_for(locks: list[threading.Lock]) -> None:
    for lock in locks:
        with lock:
            pass
