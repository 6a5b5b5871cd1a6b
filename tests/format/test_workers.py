"""An array is cut into runs for the threads to share."""

import itertools

import pytest

from gpupickle.format import workers
from gpupickle.format.framing import PIECE


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("nbytes", [1, PIECE - 1, PIECE + 1, 9_437_184, 16 * PIECE, (5 << 30) + 7])
def test_equal_runs_cover_each_byte_once(monkeypatch, threads, nbytes):
    monkeypatch.setattr(workers, "_most_threads", lambda: threads)
    runs = workers.equal_runs(nbytes)
    sizes = [run.nbytes for run in runs]
    assert [*(run.start for run in runs), nbytes] == [0, *itertools.accumulate(sizes)]
    assert min(sizes) > 0 and max(sizes) <= PIECE
