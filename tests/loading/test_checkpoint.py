"""A load that imports nothing leaves each array in the file, and checks it when it is read."""

import io
import json
import pickle
import sys

import joblib
import numpy as np
import pytest
import safetensors.numpy
import torch

import gpupickle
from gpupickle.files.source import Source
from gpupickle.loading.checkpoint import Checkpoint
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
    arrays = Checkpoint(Source(file)).arrays()
    assert arrays["b"].shape == (512, 1024)
    assert file.count < 1 << 20
    assert np.array_equal(arrays["b"], ARRAYS["b"])
    assert np.array_equal(arrays["a"], ARRAYS["a"])


@pytest.mark.parametrize("dumps", CHECKED.values(), ids=CHECKED)
def test_damage_is_found_in_the_array_that_has_it(dumps, tmp_path):
    data = bytearray(dumps(ARRAYS))
    data[len(data) // 2] ^= 1
    arrays = Checkpoint(Source.of(data)).arrays()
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


class Tagged(np.ndarray):
    def __reduce__(self):
        make, args, state = super().__reduce__()
        return make, args, (*state, "tag")

    def __setstate__(self, state):
        super().__setstate__(state[:-1])


UNUSUAL = {
    "record": np.rec.fromarrays([[1, 2], [3.0, 4]], names="a,b"),
    "strings": np.array(["a", "bc"], "T"),
    "masked": np.ma.array([[1.0, 2], [3, 4]], mask=[[0, 1], [0, 0]]).T,
    "metadata": np.zeros(2, np.dtype("f4", metadata={"a": 1})),
    "dated metadata": np.zeros(2, np.dtype("M8[s]", metadata={"a": 1})),
    "subclass": np.arange(2.0).view(Tagged),
}


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
@pytest.mark.parametrize("array", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_array_is_listed_and_converted_as_it_is(tmp_path, array, dumps):
    data = dumps({"x": array})
    assert gpupickle.inspect(io.BytesIO(data))["arrays"][0]["shape"] == list(array.shape)
    assert gpupickle.weights(io.BytesIO(data))["x"].tolist() == np.asarray(array).tolist()
    gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl")
    loaded = pickle.loads((tmp_path / "new.pkl").read_bytes())["x"]
    assert repr(loaded) == repr(array)
    assert loaded.dtype.type is array.dtype.type
    assert loaded.dtype.metadata == array.dtype.metadata


def test_safetensors_are_mapped_copy_on_write(tmp_path):
    safetensors.numpy.save_file(ARRAYS, path := tmp_path / "file")
    loaded = gpupickle.load(path, mmap=True)
    loaded["a"][:] = 0
    assert gpupickle.load(path)["a"].all()
    with path.open("r+b") as file:
        file.seek(-4, io.SEEK_END)
        file.write(np.float32(9).tobytes())
    assert loaded["c"][-1, -1] == 9


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file with holes")
def test_a_file_larger_than_memory_and_swap_is_mapped(tmp_path):
    entry = {"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 1 << 40]}
    header = json.dumps({"w": entry}).encode()
    with (path := tmp_path / "file").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + (1 << 40))
    assert gpupickle.load(path, mmap=True)["w"][-1] == 0
    path.unlink()


def test_the_class_of_records_may_be_named_but_not_called():
    with pytest.raises(gpupickle.UnsafeError, match=r"calls numpy\.record"):
        gpupickle.loads(b"\x80\x02cnumpy\nrecord\nK\x08\x85R.", safe=True)
