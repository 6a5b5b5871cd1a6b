"""`portable()`."""

import copy
import copyreg
import gzip
import io
import os
import pathlib
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pickle import dumps as early_dumps
from pickle import loads as early_loads
from types import SimpleNamespace

import cloudpickle
import joblib
import numpy as np
import pytest
import torch
from torch import load as early_torch_load

import gpupickle
from tests import models
from tests.support.savers import torch_saved


def pickle_dump(obj, path):
    with open(path, "wb") as file:
        pickle.dump(obj, file)


def pickle_load(path):
    with open(path, "rb") as file:
        return pickle.load(file)


PAIRS = {
    "pickle": (pickle_dump, pickle_load),
    "cloudpickle": (
        lambda o, p: p.write_bytes(cloudpickle.dumps(o)),
        lambda p: cloudpickle.loads(p.read_bytes()),
    ),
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
    assert loaded.device == "cpu"
    assert type(loaded.array) is np.ndarray
    assert loaded.array.tolist() == [0, 1, 2]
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


@pytest.mark.parametrize("name", ["pickle", "cloudpickle", "joblib", "joblib compressed"])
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
        hooks = torch.load.__code__, sys.modules["cupy._core.core"].array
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


def by_pickler(obj):
    pickle.Pickler(file := io.BytesIO()).dump(obj)
    return file.getvalue()


SAVERS = {
    "torch.save": torch_saved,
    "cloudpickle": lambda obj: cloudpickle.dumps(obj),
    "imported before": early_dumps,
    "Pickler": by_pickler,
}


@pytest.mark.parametrize("name", SAVERS)
def test_what_is_saved_inside_loads_as_what_is_saved_outside(two_gpus, name):
    def save():
        with gpupickle.portable():
            return SAVERS[name](bundle())

    def devices(data):
        loaded = gpupickle.loads(data)
        assert loaded.tied.head.weight is loaded.tied.embed.weight
        return (
            models.devices(loaded.tied),
            str(loaded.tied.device),
            loaded.device,
            loaded.array.device.id,
        )

    data = two_gpus(save)
    check_on_cpu(gpupickle.loads(data))
    assert two_gpus(devices, data) == ({"embed": "cuda:0", "body": "cuda:1"}, "cuda:0", "cuda:1", 0)
    assert gpupickle.weights(io.BytesIO(data))["array"].tolist() == [0, 1, 2]


@pytest.fixture(scope="module")
def torch_file(two_gpus):
    return two_gpus(lambda: torch_saved(bundle()))


class CustomPickle:
    """A `pickle_module` whose unpickler we cannot stand for."""

    __name__ = "custom"
    load = staticmethod(pickle.load)

    class Unpickler(pickle.Unpickler):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"map_location": "cpu"},
        {"map_location": "cuda:3"},
        {"map_location": torch.device("cpu")},
        {"map_location": {"cuda:1": "cpu"}},
        {"map_location": lambda storage, _: storage},
        {"map_location": lambda storage, _: storage.cuda(0)},
        {"pickle_module": pickle},
        {"pickle_module": CustomPickle()},
        {"pickle_module": CustomPickle(), "map_location": "cpu"},
    ],
)
@pytest.mark.parametrize("load", [lambda *a, **k: torch.load(*a, **k), early_torch_load])
def test_torch_load_gives_a_working_model_whatever_its_arguments(torch_file, options, load):
    with gpupickle.portable():
        check_on_cpu(load(io.BytesIO(torch_file), weights_only=False, **options))


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    "place", ["cuda:1", {"cuda:0": "cuda:1"}, lambda s, _: s.cuda(1), "cpu", "meta"]
)
def test_map_location_places_tensors_as_it_does_outside(two_gpus, weights_only, place):
    def devices():
        data = torch_saved([torch.ones(1).cuda(), torch.ones(1)])

        def load():
            return [
                t.device for t in torch.load(io.BytesIO(data), place, weights_only=weights_only)
            ]

        with gpupickle.portable():
            inside = load()
        return inside, load()

    inside, outside = two_gpus(devices)
    assert inside == outside


@pytest.mark.parametrize("name", PAIRS)
def test_every_loader_opens_a_file_of_ours(two_gpus, tmp_path, name):
    two_gpus(lambda: gpupickle.dump(bundle(), tmp_path / "file"))
    with gpupickle.portable():
        check_on_cpu(PAIRS[name][1](tmp_path / "file"))


def test_weights_only_holds_for_a_file_of_ours(one_gpu):
    weights = one_gpu(lambda: gpupickle.dumps(models.MLP().cuda().state_dict(keep_vars=True)))
    layer = gpupickle.dumps(torch.nn.ReLU())  # which safe mode would allow
    with gpupickle.portable():
        models.MLP().load_state_dict(torch.load(io.BytesIO(weights)))
        with pytest.raises(pickle.UnpicklingError, match=r"Weights only.*ReLU.*weights_only=False"):
            torch.load(io.BytesIO(layer))
        with torch.serialization.safe_globals([torch.nn.ReLU]):
            assert type(torch.load(io.BytesIO(layer))) is torch.nn.ReLU


@pytest.mark.parametrize("name", PAIRS)
def test_old_layers_and_another_systems_paths_are_repaired(tmp_path, name):
    class Foreign:
        def __reduce__(self):
            return pathlib.WindowsPath, ("runs", "train")

    def make():
        return torch.nn.Sequential(torch.nn.Upsample(scale_factor=2), torch.nn.GELU())

    old = make()
    del old[0].recompute_scale_factor, old[1].approximate
    PAIRS[name][0]([old, Foreign()], tmp_path / "file")
    with gpupickle.portable():
        model, folder = PAIRS[name][1](tmp_path / "file")
    assert model(torch.ones(1, 1, 2, 2)).equal(make()(torch.ones(1, 1, 2, 2)))
    assert folder == pathlib.PureWindowsPath("runs/train")


@pytest.mark.parametrize(
    ("data", "error"),
    [(b"cabsent\nNet\n.", ModuleNotFoundError), (b"cos\nNet\n.", AttributeError), (b"", EOFError)],
)
def test_a_loader_fails_with_the_error_that_its_caller_expects(data, error):
    with gpupickle.portable(), pytest.raises(error):
        pickle.loads(data)


def test_pickles_can_be_read_in_turn_from_a_compressed_stream():
    data = gzip.compress(b"".join(pickle.dumps([number]) for number in range(3)) + b"rest")
    with gpupickle.portable(), gzip.open(io.BytesIO(data)) as file:
        assert [pickle.load(file) for _ in range(3)] == [[0], [1], [2]]
        assert file.read() == b"rest"


def test_what_is_saved_comes_back_to_its_gpu_whatever_pickles_options(one_gpu):
    def run():
        with gpupickle.portable():
            data = pickle.dumps(torch.ones(2).cuda())
            return str(pickle.loads(data, fix_imports=True, buffers=[]).device)

    assert one_gpu(run) == "cuda:0"


def test_joblib_load_takes_its_arguments_by_position(tmp_path):
    joblib.dump([1], tmp_path / "list")
    with gpupickle.portable():
        assert joblib.load(tmp_path / "list", None, "auto") == [1]


def test_map_location_may_send_one_device_to_meta():
    with gpupickle.portable():
        assert torch.load(io.BytesIO(torch_saved(torch.ones(2))), {"cpu": "meta"}).is_meta
