"""Work through a file's runs on a few threads, each with a staging buffer, and show progress."""

import contextlib
import ctypes
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from gpupickle.format.framing import PIECE, Run

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")
Progress = Callable[[int], None]  # told of each further number of bytes done

_MAX_THREADS = 8  # more gain nothing: memory bandwidth is the limit by then
_RUNS_PER_THREAD = 2
_SHORTEST_RUN = PIECE // 4  # that is worth handing to another thread
MOST_UNSHARED = (2 * _RUNS_PER_THREAD - 1) * _SHORTEST_RUN  # bytes, too few for two threads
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
        view = np.empty(nbytes or 1, np.uint8).data  # not zeroed, since a load uses little of it
        return cls(view, ctypes.addressof(ctypes.c_char.from_buffer(view)))


def equal_runs(nbytes: int) -> list[Run]:
    """Cut some bytes into as few runs as keep every thread busy, none longer than a piece.

    After each run a thread may sleep until it gets the GIL, and a virtual core is slow to wake.
    """
    threads = _most_threads()
    count = threads * max(math.ceil(nbytes / PIECE / threads), _RUNS_PER_THREAD)
    step = max(math.ceil(nbytes / count), _SHORTEST_RUN)
    return [Run(at, min(step, nbytes - at), []) for at in range(0, nbytes, step)]


def _most_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


class Workers(contextlib.AbstractContextManager["Workers"]):
    """A pool of threads that are started when first needed, and end with the block."""

    _pool: "ThreadPoolExecutor | None" = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, *, wait: bool = True) -> None:
        """Have the threads end once their jobs are done."""
        if self._pool:
            self._pool.shutdown(wait)

    def submit(self, job: Callable[..., T], *args: object) -> "Future[T]":
        """Start a job. Raises a `RuntimeError` if there is no thread to be had, as at exit."""
        from concurrent.futures import thread  # which is slow to import, and small files need none

        # Every pool submits under this lock, so a signal's handler may be on top of its holder.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and thread._global_shutdown_lock.locked():
            raise RuntimeError("another job is being submitted")
        self._pool = self._pool or thread.ThreadPoolExecutor(_most_threads(), THREAD_NAME)
        return self._pool.submit(job, *args)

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
            with contextlib.suppress(RuntimeError):  # this thread then takes the others' shares
                for own in range(1, count):
                    self.submit(take_turns, own)
            take_turns(0)
            _wait_for(at_work)  # a helper that comes after this finds nothing left to do
        except BaseException as error:  # Ctrl-C: the helpers must let go of the file first
            failures.insert(0, error)  # and it may have come before `submit` gave their futures
            _wait_for(at_work)
        if failures:
            raise failures[0]
        return [result for group in results for result in group]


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


@contextlib.contextmanager
def progress_bar(shown: bool, verb: str, total: int) -> Iterator[Progress | None]:
    """Yield a function to be told of each further number of bytes, or None if not `shown`."""
    if not shown:
        yield None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # The file being written may be the standard output, which rich would otherwise take over.
    with progress.Progress(
        *columns, console=console.Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
        bar.update(task, completed=total)
