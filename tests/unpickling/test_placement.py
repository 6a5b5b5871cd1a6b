import contextlib
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpupickle
from tests import models
from tests.support.workers import fresh

MOVED = "absent here"


@pytest.fixture(scope="module")
def checkpoint(two_gpus):
    return two_gpus(lambda: gpupickle.dumps(models.trained_on_gpus()))


def reopen(data, warning=None, **options):
    expected = pytest.warns(gpupickle.GPUPickleWarning, match=warning)
    with expected if warning else contextlib.nullcontext([None]) as caught:
        model, optimizer = gpupickle.loads(data, **options)
    assert len(caught) == 1
    assert model.head.weight is model.embed.weight
    assert model.device == model.embed.weight.device
    for parameter in model.parameters():
        assert optimizer.state[parameter]["exp_avg"].device == parameter.device
        assert optimizer.state[parameter]["step"].is_cpu
    return models.devices(model), models.outputs(model, optimizer)


@pytest.mark.parametrize(
    ("machine", "options", "embed", "body"),
    [
        ("two_gpus", {}, "cuda:0", "cuda:1"),
        ("two_gpus", {"device": "same"}, "cuda:0", "cuda:1"),
        ("two_gpus", {"device": "cpu"}, "cpu", "cpu"),
        ("two_gpus", {"device": None}, "cuda:0", "cuda:1"),
        ("two_gpus", {"device": 1}, "cuda:1", "cuda:1"),
        ("two_gpus", {"device": "cuda:1"}, "cuda:1", "cuda:1"),
        ("two_gpus", {"device": torch.device("cuda")}, "cuda:0", "cuda:0"),
        ("two_gpus", {"device": {"cuda:1": "cpu"}}, "cuda:0", "cpu"),
        ("two_gpus", {"device": {"cuda:0": "cuda:1", "cuda:1": "cuda:0"}}, "cuda:1", "cuda:0"),
        ("one_gpu", {"warning": MOVED}, "cuda:0", "cuda:0"),
        ("no_gpu", {}, "cpu", "cpu"),
    ],
)
def test_a_model_on_two_gpus_goes_on_training(request, checkpoint, machine, options, embed, body):
    devices, outputs = request.getfixturevalue(machine)(reopen, checkpoint, **options)
    assert devices == {"embed": embed, "body": body}
    assert outputs == models.outputs(*models.trained())


def test_bare_pickle_opens_it_without_gpupickle(checkpoint, no_gpupickle, tmp_path):
    """The model's class is the user's own, here a copy that does not import gpupickle."""
    source = open(models.__file__).read()  # noqa: SIM115
    source = source.replace("import gpupickle", "").replace("gpupickle.PortableNet, ", "")

    def bare(data):
        import sys
        import types

        module = sys.modules["tests.models"] = types.ModuleType("tests.models")
        exec(source, vars(module))
        model, optimizer = pickle.loads(data)
        assert model.head.weight is model.embed.weight
        return module.outputs(model, optimizer)

    assert no_gpupickle(bare, checkpoint) == models.outputs(*models.trained())


def test_an_absent_index_warns_once_or_raises(one_gpu):
    data = fresh(lambda: gpupickle.dumps([torch.ones(2).to("cuda:6") for _ in "ab"]), gpus=7)

    def load():
        with pytest.raises(gpupickle.DeviceError, match=r"cuda:6.*absent.*cpu, cuda:0"):
            gpupickle.loads(data, device="same")
        with pytest.warns(gpupickle.GPUPickleWarning, match="cuda:6 to cuda:0") as caught:
            return [str(tensor.device) for tensor in gpupickle.loads(data)], len(caught)

    assert one_gpu(load) == (["cuda:0", "cuda:0"], 1)


def test_host_arrays_stay_unless_a_mapping_names_the_cpu(one_gpu):
    def load(data):
        with pytest.warns(gpupickle.GPUPickleWarning, match=r"\{'cpu': 'cuda:0'\}"):
            assert gpupickle.loads(data, device="cuda:0")[0].is_cpu
        tensor, array = gpupickle.loads(data, device={"cpu": "cuda:0"})
        return str(tensor.device), type(array)

    assert one_gpu(load, gpupickle.dumps([torch.ones(2), np.ones(2)])) == ("cuda:0", np.ndarray)


def test_the_environment_replaces_only_the_default(two_gpus, checkpoint):
    def load():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPUPICKLE_DEVICE", "cpu")
            return reopen(checkpoint)[0]["body"], reopen(checkpoint, device="auto")[0]["body"]

    assert two_gpus(load) == ("cpu", "cuda:1")


@pytest.mark.parametrize("device", ["gpu", "cuda:x", -1, {"cuda:0": "banana"}])
def test_an_unknown_device_lists_those_present(two_gpus, device):
    def load():
        with pytest.raises(gpupickle.DeviceError, match="present are: cpu, cuda:0, cuda:1"):
            gpupickle.loads(gpupickle.dumps(1), device=device)

    two_gpus(load)


@pytest.mark.parametrize(
    ("dumps", "loads"),
    [
        (gpupickle.dumps, gpupickle.loads),
        (gpupickle.dumps, pickle.loads),
        (pickle.dumps, gpupickle.loads),
    ],
)
def test_device_attributes_follow_and_labels_do_not(one_gpu, dumps, loads):
    def save():
        names = {"device": "cuda", "device_": "cuda:0", "device_name": "cuda", "a_device": "cuda"}
        others = {"label": "cuda", "table": {"device": "cuda"}, "audio_device": "mps"}
        return dumps(SimpleNamespace(**names, **others, weight=torch.ones(2).cuda()))

    agent = loads(one_gpu(save))
    assert {agent.device, agent.device_, agent.device_name, agent.a_device} == {"cpu"}
    assert (agent.label, agent.table, agent.audio_device) == ("cuda", {"device": "cuda"}, "mps")
    assert (torch.ones(2).to(agent.device) + agent.weight).tolist() == [2, 2]


def test_a_device_string_is_data_when_no_array_was_there():
    config = SimpleNamespace(device="cuda", weight=torch.ones(2))
    assert gpupickle.loads(gpupickle.dumps(config)).device == "cuda"
