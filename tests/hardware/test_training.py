"""Train on the GPU, save, and go on training there or on the CPU."""

import importlib.util
import pickle
import warnings

import cloudpickle
import jax
import joblib
import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import gpupickle
from tests.hardware import runs
from tests.hardware.conftest import ENV
from tests.support.savers import by_bytes
from tests.support.workers import fresh


def within_portable(obj, path):
    with gpupickle.portable():
        joblib.dump(obj, path)


WAYS = {
    "dump": (gpupickle.dump, gpupickle.load),
    "pickle": by_bytes(pickle.dumps, gpupickle.loads),
    "cloudpickle": by_bytes(cloudpickle.dumps, gpupickle.loads),
    "joblib": (joblib.dump, gpupickle.load),
    "torch.save": (torch.save, gpupickle.load),
    "portable()": (within_portable, gpupickle.load),
}
BARE = {"pickle": by_bytes(pickle.dumps), "joblib": (joblib.dump, joblib.load)}
CASES = [
    pytest.param(cls, *ways[way], id=f"{cls.__name__}, {way}")
    for classes, ways in [(runs.PLAIN, WAYS), (runs.PORTABLE, BARE)]
    for cls in classes
    for way in ways
]


@pytest.fixture
def cls(request, gpu):
    if issubclass(request.param, runs.Jax) and gpu(lambda: jax.default_backend()) == "cpu":
        pytest.skip("needs JAX's CUDA plugin")
    return request.param


@pytest.mark.parametrize(("cls", "save", "load"), CASES, indirect=["cls"])
def test_a_run_goes_on_as_it_would_have(gpu, no_gpu, tmp_path, cls, save, load):
    def start():
        save(run := runs.trained(cls), tmp_path / "run")
        return runs.future(run)

    def resume():
        return runs.future(load(tmp_path / "run"))

    expected = gpu(start)
    assert not np.allclose(*expected, atol=2e-3)
    np.testing.assert_allclose(gpu(resume), expected, atol=1e-5)
    np.testing.assert_allclose(no_gpu(resume), expected, atol=2e-4)


@pytest.mark.parametrize("cls", runs.PLAIN, indirect=True)
def test_bare_pickle_opens_a_dump_to_the_cpu(gpu, no_gpu, cls):
    data, expected = gpu(lambda: (gpupickle.dumps(run := runs.trained(cls)), runs.future(run)))
    found = no_gpu(lambda: runs.future(pickle.loads(data)))
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("cls", runs.PLAIN, indirect=True)
def test_the_cpu_can_be_chosen_beside_a_gpu(gpu, cls):
    def run():
        data = gpupickle.dumps(run := runs.trained(cls))
        return runs.future(gpupickle.loads(data, device="cpu")), runs.future(run)

    np.testing.assert_allclose(*gpu(run), atol=2e-4)


@pytest.mark.parametrize(
    ("cls", "way"),
    [
        (runs.Torch, WAYS["dump"]),
        (runs.Torch, WAYS["pickle"]),
        (runs.PortableTorch, BARE["pickle"]),
    ],
    ids=["dump", "rescue", "mixin"],
)
def test_cudnn_finds_its_flat_weights(gpu, tmp_path, cls, way):
    def run():
        way[0](runs.trained(cls), tmp_path / "run")
        loaded = way[1](tmp_path / "run")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "RNN module weights")
            loaded.step()
        return {weight.untyped_storage().data_ptr() for weight in loaded.model.rnn.parameters()}

    assert len(gpu(run)) == 1


def test_a_compiled_model_is_unwrapped(gpu):
    def save():
        model = torch.compile(torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.GELU()).cuda())
        expected = model(torch.from_numpy(runs.X).cuda()).tolist()
        return gpupickle.dumps(model, unwrap=True), expected

    data, expected = gpu(save)
    found = pickle.loads(data)(torch.from_numpy(runs.X)).tolist()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_ddp_and_fsdp2_over_nccl(tmp_path):
    nets = {"ddp": runs.Net, "fsdp2": runs.Dense}

    def save():
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("nccl", f"file://{tmp_path}/s", rank=0, world_size=1)
        expected = {}
        for name, wrap in {"ddp": DistributedDataParallel, "fsdp2": fully_shard}.items():
            run = runs.trained(lambda name=name, wrap=wrap: runs.Torch(wrap, nets[name]))
            gpupickle.dump(run, tmp_path / name, gather=True)
            expected[name] = runs.future(run)
        return expected

    for name, expected in fresh(save, gpus=1, env=ENV).items():
        run = gpupickle.load(tmp_path / name)
        assert type(run.model) is nets[name]
        np.testing.assert_allclose(runs.future(run), expected, atol=2e-4)


@pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs Keras 3")
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_goes_on_training_on_the_cpu(tmp_path, backend):
    def future(model):
        now = model.predict(runs.X, verbose=0)
        model.train_on_batch(runs.X, runs.Y)
        return now, model.predict(runs.X, verbose=0)

    def start():
        import keras

        layers = keras.layers.Dense(4, "tanh"), keras.layers.BatchNormalization()
        model = keras.Sequential([keras.Input((6,)), *layers, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.05, epsilon=1e-3), "mse")
        model.fit(runs.X, runs.Y, epochs=3, verbose=0)
        assert "cuda" in str(model.weights[0].value.device)
        gpupickle.dump(model, tmp_path / "model")
        return future(model), future(gpupickle.load(tmp_path / "model"))

    env = {**ENV, "KERAS_BACKEND": backend, "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    expected, again = fresh(start, gpus=1, env=env)
    on_cpu = fresh(lambda: future(gpupickle.load(tmp_path / "model")), env=env)
    np.testing.assert_allclose([again, on_cpu], [expected, expected], atol=2e-4)
