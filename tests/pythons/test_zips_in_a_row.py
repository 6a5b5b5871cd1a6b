"""Zip archives that lie back to back in one file, which each Python's zipfile sees differently."""

import io
import pickle
import zipfile

import numpy as np
import pytest

import gpupickle


def npz(value):
    np.savez(file := io.BytesIO(), w=np.full(4, value))
    return file.getvalue()


@pytest.mark.parametrize("is_zip64", [False, True])  # torch's always are
def test_archives_of_one_size_load_in_turn(monkeypatch, is_zip64):
    if is_zip64:
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 0)
    file = io.BytesIO(npz(1) + npz(2) + npz(3))
    assert (b"PK\6\6" in file.getvalue()) == is_zip64
    assert [gpupickle.load(file)["w"][0] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(EOFError):
        gpupickle.load(file)


def test_archives_that_count_from_the_start_of_the_file_load_in_turn():
    file = io.BytesIO()
    for value in 1, 2, 3:
        np.savez(file, w=np.full(4, value))
    file.seek(0)
    assert [gpupickle.load(file)["w"][0] for _ in range(3)] == [1, 2, 3]


def test_a_pickle_after_an_archive_is_not_lost():
    file = io.BytesIO(npz(1) + pickle.dumps("between") + npz(2) + pickle.dumps("after"))
    first, between, second, after = (gpupickle.load(file) for _ in range(4))
    assert (first["w"][0], between, second["w"][0], after) == (1, "between", 2, "after")


def test_two_torch_saves_load_in_turn():
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    for value in 1.0, 2.0:
        torch.save(torch.full((4,), value), file)
    file.seek(0)
    assert [gpupickle.load(file)[0].item() for _ in range(2)] == [1, 2]
