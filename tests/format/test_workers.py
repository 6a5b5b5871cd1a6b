"""An array is cut into runs for the threads to share, or for the caller alone if it must be."""

import itertools
import threading
import time

import numpy as np
import pytest

import gpupickle
from gpupickle.format import workers
from gpupickle.format.framing import PIECE, Run
from tests.support.interrupts import is_interrupted
from tests.support.workers import script


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("nbytes", [1, PIECE - 1, PIECE + 1, 9_437_184, 16 * PIECE, (5 << 30) + 7])
def test_equal_runs_cover_each_byte_once(monkeypatch, threads, nbytes):
    monkeypatch.setattr(workers, "_most_threads", lambda: threads)
    runs = workers.equal_runs(nbytes)
    sizes = [run.nbytes for run in runs]
    assert [*(run.start for run in runs), nbytes] == [0, *itertools.accumulate(sizes)]
    assert min(sizes) > 0 and max(sizes) <= PIECE


def test_nothing_that_a_stage_held_before_reaches_a_file(monkeypatch):
    values, allocate = np.arange(PIECE, dtype=np.uint16), workers.Stage.allocate
    grid = values.reshape(1024, -1)
    shared = [grid[:, 3], grid[5, 1:9], values.view(np.uint8)[1:8], values[:5].view("V10")]
    alone = [np.ones((700, 900))[::2, ::-3], np.ones(3, np.int8), np.empty(0)]

    def saved(filler):
        def used_stage(nbytes):
            stage = allocate(nbytes)
            stage.view[:] = filler * len(stage.view)
            return stage

        monkeypatch.setattr(workers.Stage, "allocate", used_stage)
        return gpupickle.dumps([shared, alone])

    assert saved(b"a") == saved(b"b")


RUNS = [Run(start, 1, []) for start in range(40)]


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(workers, "_most_threads", lambda: 3)


def starts():
    return workers.map_runs(lambda run, _: [run.start], RUNS, threaded=True)


def test_the_threads_work_at_once_and_the_results_are_in_order(three_threads):
    together, seen = threading.Barrier(3, timeout=60), set()

    def work(run, _):
        if threading.current_thread() not in seen:
            seen.add(threading.current_thread())
            together.wait()
        return [run.start]

    assert workers.map_runs(work, RUNS, threaded=True) == list(range(40))
    assert [thread for thread in seen if thread.is_alive()] == [threading.current_thread()]


@pytest.mark.parametrize("package", ["gpupickle", "concurrent.futures"])
def test_no_work_goes_on_after_ctrl_c(three_threads, package):
    def work(run, _):
        at_work.append(run)
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.01)
        at_work.remove(run)
        return []

    def action():
        workers.map_runs(work, RUNS[:6], threaded=True)

    at_work = []
    action()  # so that the imports are done
    for moment in itertools.count():
        if not is_interrupted(action, moment, "call", package):
            break
        assert not at_work
    assert moment > 3


PROGRAM = """
import atexit, os, signal, threading
from tests.format.test_workers import starts, workers
workers._most_threads = lambda: 3
signal.alarm(60)
def report(*_):
    print(starts() == list(range(40)), flush=True)
"""
MOMENTS = {
    "at exit, for the first time": "atexit.register(report)",
    "at exit": "starts(); atexit.register(report)",
    "in a forked child, with its parent's pool": """
with workers.Workers() as pool:
    pool.submit(int).result()
    if child := os.fork():
        os._exit(os.waitpid(child, 0)[1] and 1)
    signal.alarm(60)
    workers.map_runs = pool.map_runs
    report()
""",
    "in a signal's handler, while a thread is being started": """
def start(thread, start=threading.Thread.start):
    threading.Thread.start = start
    signal.raise_signal(signal.SIGTERM)
    start(thread)
signal.signal(signal.SIGTERM, report)
threading.Thread.start = start
starts()
""",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_the_work_is_done_where_a_pool_cannot_serve(moment):
    assert script(PROGRAM + MOMENTS[moment]).stdout == "True\n"
