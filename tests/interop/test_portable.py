"""`portable()`."""

import copy
import copyreg
import io
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pickle import dumps as early_dumps
from pickle import loads as early_loads
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import torch

import gpupickle
from tests import models


def pickle_dump(obj, path):
    with open(path, "wb") as file:
        pickle.dump(obj, file)


def pickle_load(path):
    with open(path, "rb") as file:
        return pickle.load(file)


PAIRS = {
    "pickle": (pickle_dump, pickle_load),
    "joblib": (lambda o, p: joblib.dump(o, p), lambda p: joblib.load(p)),
    "joblib compressed": (lambda o, p: joblib.dump(o, p, 3), lambda p: joblib.load(p)),
    "torch": (lambda o, p: torch.save(o, p), lambda p: torch.load(p, weights_only=False)),
}


def bundle():
    import cupy

    parallel = torch.nn.DataParallel(models.MLP().cuda())
    parts = {"tied": models.Tied().spread(), "array": cupy.asarray(np.arange(3))}
    return SimpleNamespace(**parts, parallel=parallel, device="cuda:1")


def check_on_cpu(loaded):
    assert (loaded.device, type(loaded.array), loaded.array.tolist()) == (
        "cpu",
        np.ndarray,
        [0, 1, 2],
    )
    assert loaded.tied(models.TOKENS).equal(models.Tied()(models.TOKENS))
    assert loaded.parallel(models.FEATURES).equal(models.MLP()(models.FEATURES))


@pytest.mark.parametrize("name", PAIRS)
def test_plain_loads_follow_the_placement_rules(two_gpus, tmp_path, name):
    save, load = PAIRS[name]
    two_gpus(lambda: save(bundle(), tmp_path / "file"))

    def on_the_other_gpu():
        with gpupickle.portable("cuda:1"):
            loaded = load(tmp_path / "file")
        return models.devices(loaded.tied), str(loaded.tied.device), loaded.array.device.id

    assert two_gpus(on_the_other_gpu) == ({"embed": "cuda:1", "body": "cuda:1"}, "cuda:1", 1)
    with gpupickle.portable():
        check_on_cpu(load(tmp_path / "file"))
    with pytest.raises(RuntimeError, match="CUDA"):
        load(tmp_path / "file")


@pytest.mark.parametrize("name", ["pickle", "joblib", "joblib compressed"])
def test_plain_save_opens_without_gpu_and_restores_device(two_gpus, tmp_path, name):
    save, load = PAIRS[name]

    def round_trip():
        with gpupickle.portable():
            save(bundle(), tmp_path / "file")
            return models.devices(load(tmp_path / "file").tied)

    assert two_gpus(round_trip) == {"embed": "cuda:0", "body": "cuda:1"}
    check_on_cpu(load(tmp_path / "file"))


def test_functions_that_were_imported_before_the_block_are_covered(two_gpus, no_gpupickle):
    def save():
        arrays = [torch.ones(2).cuda(), bundle().array, torch.device("cuda")]
        plain = early_dumps(arrays[:2])
        with gpupickle.portable():
            assert copy.deepcopy(arrays[2]).type == "cuda"
            return plain, early_dumps(arrays)

    def describe(data):
        return [str(each) for each in pickle.loads(data)]

    plain, free = two_gpus(save)
    assert no_gpupickle(describe, free) == ["tensor([1., 1.])", "[0 1 2]", "cpu"]
    with gpupickle.portable():
        assert [each.tolist() for each in early_loads(plain)] == [[1, 1], [0, 1, 2]]


def test_what_has_no_device_is_saved_as_ever():
    obj = {"a": np.arange(3), "b": [1]}
    expected = pickle.dumps(obj, 2)
    with gpupickle.portable():
        assert pickle.dumps(obj, 2) == expected
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(threading.Lock())


def test_weights_only_is_not_relaxed(one_gpu):
    def save(make):
        torch.save(make(), file := io.BytesIO())
        return file

    weights = one_gpu(save, lambda: models.MLP().cuda().state_dict())
    whole = one_gpu(save, lambda: models.MLP().cuda())
    with gpupickle.portable():
        assert torch.load(io.BytesIO(weights.getvalue()))["layers.0.bias"].is_cpu
        with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
            torch.load(io.BytesIO(whole.getvalue()))


def test_it_nests_and_keeps_to_its_thread(two_gpus):
    def run():
        data, found = pickle.dumps(torch.ones(1).cuda()), []

        def note():
            found.append(str(pickle.loads(data).device))

        with gpupickle.portable("cpu"):
            with gpupickle.portable("cuda:1"):
                note()
            with gpupickle.portable():
                note()
            (thread := threading.Thread(target=note)).start()
            thread.join()
        note()
        return found

    assert two_gpus(run) == ["cuda:1", "cpu", "cuda:0", "cuda:0"]


def test_everything_is_undone_after_an_error():
    import cupy  # noqa: F401

    def snapshot():
        functions = pickle.load, pickle.dumps, joblib.load, joblib.dump, torch.load
        hooks = list(torch.serialization._package_registry), sys.modules["cupy._core.core"].array
        return functions, hooks, dict(copyreg.dispatch_table)

    before = snapshot()
    with pytest.raises(ZeroDivisionError), gpupickle.portable():
        assert snapshot() != before
        divmod(1, 0)
    assert snapshot() == before


def test_joblib_gets_all_that_is_in_a_fifo(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with ThreadPoolExecutor() as pool, gpupickle.portable():
        pool.submit(path.write_bytes, pickle.dumps([1, 2]))
        assert joblib.load(path) == [1, 2]
