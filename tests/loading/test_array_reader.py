"""Long arrays in other tools' files are read in pieces, and checked as a whole."""

import itertools
import mmap
import pickle
import threading

import joblib
import numpy as np
import pytest

import gpupickle
from gpupickle.arrays.memory import address_of
from gpupickle.format.framing import PIECE
from gpupickle.format.workers import Workers
from gpupickle.loading.array_files import ArrayReader

SIZES = pytest.mark.parametrize("nbytes", [0, 1, PIECE, PIECE + 1, 5 * PIECE - 3])


def noise(nbytes):
    return np.random.default_rng(0).integers(256, size=nbytes, dtype=np.uint8)


@SIZES
def test_a_tensor_is_read_whole_from_a_file_and_from_memory(tmp_path, nbytes):
    import torch

    torch.save(tensor := torch.from_numpy(noise(nbytes)), path := tmp_path / "x.pt")
    assert gpupickle.load(path).equal(tensor)
    assert gpupickle.loads(path.read_bytes()).equal(tensor)


@SIZES
def test_what_follows_a_joblib_array_is_found(tmp_path, nbytes):
    joblib.dump([noise(nbytes), "after"], tmp_path / "x")
    array, after = gpupickle.load(tmp_path / "x")
    assert np.array_equal(array, noise(nbytes))
    assert after == "after"


@pytest.mark.parametrize("piece", range(5))
def test_damage_is_found_in_any_piece(tmp_path, piece):
    import torch

    torch.save(torch.from_numpy(noise(5 * PIECE)), path := tmp_path / "x.pt")
    data = bytearray(path.read_bytes())
    data[piece * PIECE + PIECE // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(gpupickle.DamagedFileError, match="fails its checksum"):
        gpupickle.load(path)


def test_ctrl_c_while_the_threads_end_leaves_no_load_running(tmp_path, monkeypatch):
    def interrupted(filler, *error):
        Workers.__exit__(filler, *error)
        raise KeyboardInterrupt

    joblib.dump(noise(5 * PIECE), tmp_path / "x")
    monkeypatch.setattr(ArrayReader, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gpupickle.load(tmp_path / "x", safe=True)
    assert gpupickle.loads(pickle.dumps(noise)) is noise


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs huge pages")
def test_arrays_lie_side_by_side_and_no_thread_outlives_the_load(tmp_path):
    sizes = [10 * PIECE, 100_001, PIECE + 7, 65_536, 70_000, 2 * PIECE, 90_003]
    joblib.dump([np.full(n, i, np.uint8) for i, n in enumerate(sizes)], tmp_path / "file")
    threads = threading.enumerate()
    arrays = gpupickle.load(tmp_path / "file")[1:]
    assert threading.enumerate() == threads
    gaps = [address_of(b) - address_of(a) - a.nbytes for a, b in itertools.pairwise(arrays)]
    assert all(0 <= gap < 64 for gap in gaps)
    del arrays[1::2]
    assert [set(array.tobytes()) for array in arrays] == [{1}, {3}, {5}]
