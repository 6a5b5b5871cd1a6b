import copy
import functools
import io
import pickle
import threading

import cloudpickle
import joblib
import numpy as np
import pytest
import skorch
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpupickle
from gpupickle import PortableNet
from tests import models, nets
from tests.estimators import Ridge, X, Y
from tests.support.savers import by_bytes
from tests.support.workers import fresh

SAVERS = {
    **{f"pickle {n}": by_bytes(functools.partial(pickle.dumps, protocol=n)) for n in range(2, 6)},
    "cloudpickle": by_bytes(cloudpickle.dumps),
    "joblib": (joblib.dump, joblib.load),
    "joblib compressed": (functools.partial(joblib.dump, compress=3), joblib.load),
    "joblib mmap": (joblib.dump, functools.partial(joblib.load, mmap_mode="r")),
    "torch": (torch.save, functools.partial(torch.load, weights_only=False)),
    "gpupickle": (gpupickle.dump, gpupickle.load),
    "rescued joblib": (joblib.dump, gpupickle.load),
}


@pytest.fixture(params=SAVERS)
def saver(request, tmp_path):
    save, load = SAVERS[request.param]
    path = tmp_path / "net"
    return lambda obj: save(obj, path) and None, lambda: load(path)


class Box(PortableNet):
    def __init__(self, **parts):
        vars(self).update(parts)


class Slotted(PortableNet):
    __slots__ = ("unset", "weight")


class Counting:
    def __getstate__(self):
        return [self.weight, self.saves + 1]

    def __setstate__(self, state):
        self.weight, self.saves = state


class PortableCounting(PortableNet, Counting):
    pass


class Rebuilding(Box):
    portable_exclude = ("lock",)

    def portable_rebuild(self):
        self.lock = f"rebuilt on {self.weight.device}"


def on_gpu():
    return torch.arange(3.0).cuda()


def test_a_module_predicts_and_trains_anywhere(two_gpus, no_gpu, saver):
    save, load = saver

    def make():
        model, model.optimizer = models.trained_on_gpus(models.PortableTied)
        save(model)

    def use():
        model = load()
        assert model.head.weight is model.embed.weight
        return models.devices(model), models.outputs(model, model.optimizer)

    two_gpus(make)
    expected = models.outputs(*models.trained())
    assert no_gpu(use) == ({"embed": "cpu", "body": "cpu"}, expected)
    assert two_gpus(use) == ({"embed": "cuda:0", "body": "cuda:1"}, expected)


@pytest.mark.parametrize("instance", [False, True], ids=["class", "instance"])
def test_a_skorch_pipeline_predicts_and_trains_on_the_cpu(one_gpu, no_gpu, saver, instance):
    save, load = saver
    one_gpu(lambda: save(nets.fitted_pipeline(instance=instance, device="cuda")))
    assert no_gpu(lambda: nets.predictions(load())) == nets.predictions(nets.fitted_pipeline())


@pytest.mark.parametrize("instance", [False, True], ids=["class", "instance"])
@pytest.mark.parametrize(
    ("save", "load"),
    [
        (gpupickle.dump, gpupickle.load),
        (gpupickle.dump, joblib.load),
        (joblib.dump, gpupickle.load),
    ],
)
def test_an_ordinary_skorch_net_is_portable_too(one_gpu, tmp_path, instance, save, load):
    path = tmp_path / "net"
    one_gpu(lambda: save(nets.fitted_pipeline(skorch.NeuralNetClassifier, instance, "cuda"), path))
    pipeline = load(path)
    assert pipeline[-1].device == "cpu"
    assert nets.predictions(pipeline) == nets.predictions(nets.fitted_pipeline())


@pytest.mark.parametrize("library", ["cupy", "jax"])
def test_an_estimator_predicts_without_its_library(one_gpu, no_gpu, saver, library):
    save, load = saver
    one_gpu(lambda: save(make_pipeline(StandardScaler(), Ridge(library=library)).fit(X, Y)))
    expected = make_pipeline(StandardScaler(), Ridge()).fit(X, Y).decision_function(X)
    assert np.array_equal(no_gpu(lambda: load().decision_function(X)), expected)
    assert one_gpu(lambda: type(load()[-1].layers_[0]["w"]).__module__).startswith(library)


def test_grid_search_and_clone(one_gpu, no_gpu, tmp_path):
    def search(library):
        grid = GridSearchCV(Ridge(library=library), {"alpha": [1, 1e4]}, n_jobs=2, cv=2).fit(X, Y)
        joblib.dump(grid, tmp_path / library)
        return grid.decision_function(X)

    expected = one_gpu(search, "cupy")
    assert np.array_equal(
        no_gpu(lambda: joblib.load(tmp_path / "cupy").decision_function(X)), expected
    )
    assert not hasattr(clone(Ridge(2).fit(X, Y)), "layers_")


def test_a_skorch_net_in_a_parallel_grid_search():
    net = nets.PortableClassifier(models.MLP(), max_epochs=2, verbose=0)
    grid = GridSearchCV(clone(net), {"lr": [0.0, 1.0]}, n_jobs=2, cv=2).fit(X, Y)
    assert grid.best_params_ == {"lr": 1.0}


def test_nesting_cycles_slots_lambdas_and_hooks(one_gpu, saver):
    save, load = saver

    def make():
        slotted, counting = Slotted(), PortableCounting()
        slotted.weight = counting.weight = weight = on_gpu()
        counting.saves = 0
        inner = Rebuilding(weight=weight, lock=threading.Lock())
        net = Box(inner=inner, slotted=slotted, counting=counting, view=weight[1:])
        net.scale = lambda x: x * weight
        net.owner = inner.owner = {"net": net}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("gpupickle.saving.api.warn", str)  # of the lambda
            save([net, slotted])

    one_gpu(make)
    net, slotted = load()
    assert net.owner["net"] is net and net.inner.owner is net.owner
    assert net.inner.weight is net.slotted.weight is net.counting.weight
    assert (net.inner.lock, net.counting.saves) == ("rebuilt on cpu", 1)
    assert slotted.weight.tolist() == [0, 1, 2] and not hasattr(slotted, "unset")
    net.view[0] = 7
    assert net.scale(2).tolist() == [0, 14, 4]


def test_the_state_has_host_params_under_the_names_of_weights(two_gpus):
    def state():
        model = models.PortableTied().spread()
        return model.__getstate__(), gpupickle.weights(model)

    state, weights = two_gpus(state)
    assert state["version"] == 1
    assert state["params"].keys() == weights.keys() - {"head.weight"}  # which is tied
    assert all(np.array_equal(array, weights[name]) for name, array in state["params"].items())
    with pytest.raises(gpupickle.LoadError, match="upgrade gpupickle"):
        models.PortableTied().__setstate__({**state, "version": 2})


def test_saving_takes_no_device_memory_and_changes_nothing():
    def save():
        import counters

        model = models.PortableTied().spread()
        pointers, before = [p.data_ptr() for p in model.parameters()], counters.reset()
        pickle.dumps(model)
        assert pointers == [p.data_ptr() for p in model.parameters()]
        return counters.read().total_peak - before.total_now, torch.cuda.max_memory_allocated(
            0
        ) - torch.cuda.memory_allocated(0)

    assert fresh(save, gpus=2, simulated=True) == (0, 0)


def test_an_optimizer_beside_a_host_net_still_trains_it(saver):
    save, load = saver
    save(models.trained(models.PortableTied))
    for model, optimizer in load(), copy.deepcopy(models.trained(models.PortableTied)):
        assert optimizer.param_groups[0]["params"][0] is model.embed.weight
        assert models.outputs(model, optimizer) == models.outputs(*models.trained())


def test_deepcopy_and_dump_keep_a_gpu_net_with_its_optimizer(two_gpus):
    def copies():
        pair = models.trained_on_gpus(models.PortableTied)
        twins = copy.deepcopy(pair), gpupickle.loads(gpupickle.dumps(pair))
        return [(models.devices(model), models.outputs(model, opt)) for model, opt in twins]

    expected = {"embed": "cuda:0", "body": "cuda:1"}, models.outputs(*models.trained())
    assert two_gpus(copies) == [expected, expected]


def test_the_environment_or_a_block_picks_the_device(two_gpus):
    def load():
        data = pickle.dumps(Box(weight=on_gpu(), device="cuda:0"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPUPICKLE_DEVICE", "cpu")
            by_variable = pickle.loads(data)
        with gpupickle.portable("cuda:1"):
            by_block = pickle.loads(data)
        return [
            (str(n.weight.device), n.device) for n in (pickle.loads(data), by_variable, by_block)
        ]

    assert two_gpus(load) == [(device, device) for device in ("cuda:0", "cpu", "cuda:1")]


def test_a_base_that_would_hide_it_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"class Net\(PortableNet, Module\)"):

        class Net(torch.nn.Module, PortableNet):
            pass


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy stream"])
def test_the_blobs_of_older_skorches_open(one_gpu, as_zip):
    def save():
        pipeline = nets.fitted_pipeline(skorch.NeuralNetClassifier, device="cuda")
        state, key = pipeline[-1].__getstate__(), "__cuda_dependent_attributes__"
        torch.save(
            pickle.loads(state[key]), blob := io.BytesIO(), _use_new_zipfile_serialization=as_zip
        )
        pipeline[-1].__getstate__ = lambda: {**state, key: blob.getvalue()}
        return pickle.dumps(pipeline)

    assert nets.predictions(gpupickle.loads(one_gpu(save))) == nets.predictions(
        nets.fitted_pipeline()
    )
