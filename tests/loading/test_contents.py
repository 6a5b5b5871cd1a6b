"""A load that imports nothing leaves each array in the file, and checks it when it is read."""

import io
import pickle

import joblib
import numpy as np
import pytest
import safetensors.numpy
import torch

import gpupickle
from gpupickle.files.source import Source
from gpupickle.loading.contents import Contents
from tests.loading.test_other_files import written
from tests.support.savers import torch_saved

ARRAYS = {name: np.full((512, 1024), number, np.float32) for number, name in enumerate("abc", 1)}


def tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


CHECKED = {
    "ours": gpupickle.dumps,
    "torch zip": lambda arrays: torch_saved(tensors(arrays)),
    "npz": written(lambda arrays, file: np.savez(file, **arrays)),
}
UNCHECKED = {
    "torch legacy": lambda arrays: torch_saved(
        tensors(arrays), _use_new_zipfile_serialization=False
    ),
    "safetensors": safetensors.numpy.save,
    "joblib": written(joblib.dump),
}
EVERY = CHECKED | UNCHECKED


class Counting(io.BytesIO):
    count = 0

    def read(self, nbytes=-1):
        self.count += len(data := super().read(nbytes))
        return data

    def readinto(self, buffer):
        self.count += (nbytes := super().readinto(buffer))
        return nbytes


@pytest.mark.parametrize("dumps", EVERY.values(), ids=EVERY)
def test_only_the_array_that_is_asked_for_is_read(dumps):
    file = Counting(dumps(ARRAYS))
    arrays = Contents(Source(file)).arrays()
    assert arrays["b"].shape == (512, 1024)
    assert file.count < 1 << 20
    assert np.array_equal(arrays["b"], ARRAYS["b"])
    assert np.array_equal(arrays["a"], ARRAYS["a"])


@pytest.mark.parametrize("dumps", CHECKED.values(), ids=CHECKED)
def test_damage_is_found_in_the_array_that_has_it(dumps, tmp_path):
    data = bytearray(dumps(ARRAYS))
    data[len(data) // 2] ^= 1
    arrays = Contents(Source.of(data)).arrays()
    assert np.array_equal(arrays["c"], ARRAYS["c"])
    with pytest.raises(gpupickle.DamagedFileError):
        np.asarray(arrays["b"])
    for call in (
        gpupickle.weights,
        gpupickle.verify,
        lambda f: gpupickle.convert(f, tmp_path / "x.pkl"),
    ):
        with pytest.raises(gpupickle.DamagedFileError, match="array 'b' fails its checksum"):
            call(io.BytesIO(data))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_views_structures_and_scalars_survive_convert(tmp_path, compress):
    grid = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    obj = [grid, grid[1:, ::2], np.array([(1, 2.0)], "i2,f4"), np.datetime64("2020-01-02")]
    gpupickle.convert(io.BytesIO(gpupickle.dumps(obj, compress=compress)), tmp_path / "new.pkl")
    loaded = pickle.loads((tmp_path / "new.pkl").read_bytes())
    assert repr(loaded) == repr(obj)
    assert np.shares_memory(loaded[0], loaded[1])
