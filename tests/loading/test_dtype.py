"""`load(dtype=)`."""

import io
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import gpupickle
from tests.redirecting.assuming import Holder
from tests.support.savers import joblib_saved, torch_saved

SAVERS = [gpupickle.dumps, pickle.dumps, joblib_saved, torch_saved]
SAVERS += [lambda obj: torch_saved(obj, _use_new_zipfile_serialization=False)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("save", SAVERS)
def test_a_model_is_as_torch_would_cast_it(save, dtype):
    model = nn.Sequential(nn.Linear(900, 700), nn.BatchNorm1d(700)).eval()
    loaded, x = gpupickle.loads(save(model), dtype=dtype), torch.rand(2, 900).to(dtype)
    torch.testing.assert_close(loaded.state_dict(), model.to(dtype).state_dict(), rtol=0, atol=0)
    assert type(loaded[0].weight) is nn.Parameter
    assert torch.equal(loaded(x), model(x))


@pytest.mark.parametrize("save", [gpupickle.dumps, pickle.dumps, torch_saved])
def test_views_still_share_memory(save):
    whole = torch.arange(12.0).reshape(3, 4)
    first, second = gpupickle.loads(save([whole, whole[1:, 2]]), dtype="half")
    first += 1
    assert (second.dtype, second.tolist()) == (torch.half, [7, 11])


def test_so_do_those_of_a_net_from_a_gpu(one_gpu):
    def save():
        whole = torch.arange(4.0).cuda()
        return [dumps(Holder([whole, whole[2:]])) for dumps in (gpupickle.dumps, pickle.dumps)]

    def on_gpu(data):
        part = gpupickle.loads(data, dtype="half").model[1]
        return part.is_cuda, part.dtype, part.cpu().tolist()

    for data in one_gpu(save):
        first, second = gpupickle.loads(data, dtype="half").model
        first += 1
        assert (second.dtype, second.tolist()) == (torch.half, [3, 4])
        assert one_gpu(on_gpu, data) == (True, torch.half, [2, 3])


def npz_saved(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("save", [*SAVERS, npz_saved])
def test_numpys_floats_are_cast_and_nothing_else_is(save):
    arrays = {"w": np.asfortranarray(np.eye(2, 3)) / 3, "ids": np.arange(3), "z": np.ones(1) * 1j}
    loaded = gpupickle.loads(save(arrays), dtype="float32")
    for name, array in {**arrays, "w": arrays["w"].astype("float32")}.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_memory_that_is_also_viewed_as_integers_keeps_those():
    floats = torch.tensor([1.0, 2.0])
    loaded = gpupickle.loads(gpupickle.dumps([floats, floats.view(torch.int32)]), dtype="half")
    torch.testing.assert_close(loaded, [floats.half(), floats.view(torch.int32)])


@pytest.mark.parametrize("mmap", [False, True])
def test_an_array_is_never_whole_in_its_stored_dtype(tmp_path, mmap, monkeypatch):
    gpupickle.dump(values := np.arange(8 << 20, dtype="float64"), tmp_path / "w")
    monkeypatch.setattr("gpupickle.loading.native.allocate_each", allocate_visibly)
    tracemalloc.start()
    loaded = gpupickle.load(tmp_path / "w", dtype="float32", mmap=mmap)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert loaded.nbytes < peak < values.nbytes
    np.testing.assert_array_equal(loaded, values.astype("float32"), strict=True)


def allocate_visibly(sizes):
    return [np.empty(size, np.uint8) for size in sizes]


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_value_that_does_not_fit_is_an_error(save, make):
    with pytest.raises(gpupickle.LoadError, match="'large' are too large for float16"):
        gpupickle.loads(save({"small": make([1.0]), "large": make([1e9])}), dtype="float16")
    assert gpupickle.loads(save(make([-np.inf])), dtype="float16").tolist() == [-np.inf]


def test_only_a_floating_point_dtype_is_taken():
    with pytest.raises(ValueError, match="dtype must be one of"):
        gpupickle.loads(gpupickle.dumps(1), dtype="int8")
