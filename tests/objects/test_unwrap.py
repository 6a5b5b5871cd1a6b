import contextlib
import pickle

import pytest
import torch
from torch import nn

import gpupickle
from tests import models

EXPECTED = models.MLP()(models.FEATURES)


def wrapped_twice():
    return nn.Sequential(nn.Identity(), nn.DataParallel(torch.compile(models.MLP())))


def test_unwrap_shares_the_weights_and_leaves_the_original():
    holder = {"nets": [wrapped_twice()], "epoch": 3}
    keys = list(holder["nets"][0].state_dict())
    bare = gpupickle.unwrap(holder)["nets"][0]
    assert type(bare[1]) is models.MLP and bare(models.FEATURES).equal(EXPECTED)
    assert all(
        a is b for a, b in zip(bare.parameters(), holder["nets"][0].parameters(), strict=True)
    )
    assert list(holder["nets"][0].state_dict()) == keys


def test_state_dicts_lose_the_prefixes():
    bare = nn.Sequential(nn.Identity(), models.MLP())
    checkpoint = gpupickle.unwrap({"state": wrapped_twice().state_dict()})
    assert list(checkpoint["state"]) == list(bare.state_dict())
    bare.load_state_dict(checkpoint["state"])


def test_a_submodule_that_is_called_module_keeps_its_name():
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "head": nn.Linear(1, 1)})
    assert list(gpupickle.unwrap(nn.DataParallel(model).state_dict())) == list(model.state_dict())


@pytest.mark.parametrize(("saving", "loading"), [(True, False), (False, True)])
def test_dump_and_load_can_unwrap(saving, loading):
    loaded = gpupickle.loads(gpupickle.dumps(wrapped_twice(), unwrap=saving), unwrap=loading)
    assert type(loaded[1]) is models.MLP and loaded(models.FEATURES).equal(EXPECTED)


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_data_parallel_is_mapped_to_the_devices_present(two_gpus, one_gpu, dumps):
    data = two_gpus(lambda: dumps(nn.DataParallel(models.MLP().to("cuda:1"), [1, 0])))

    def load(moves, **options):
        with pytest.warns(gpupickle.GPUPickleWarning) if moves else contextlib.nullcontext():
            model = gpupickle.loads(data, **options)
        assert all(weight.device == model.src_device_obj for weight in model.parameters())
        return model.device_ids, model.output_device

    assert two_gpus(load, False) == ([1, 0], 1)
    assert two_gpus(load, False, device={"cuda:0": "cuda:1", "cuda:1": "cuda:0"}) == ([0, 1], 0)
    assert one_gpu(load, True) == ([0], 0)


def test_data_parallel_runs_forward_on_one_gpu(two_gpus, one_gpu):
    """With a module that needs no kernel, so that the simulator can run it."""

    def save():
        module = nn.Identity()
        module.weight = nn.Parameter(torch.ones(1))
        return gpupickle.dumps(nn.DataParallel(module.cuda()))

    def forward(data):
        with pytest.warns(gpupickle.GPUPickleWarning):
            result = gpupickle.loads(data)(models.FEATURES)
        return str(result.device), result.cpu()

    device, result = one_gpu(forward, two_gpus(save))
    assert device == "cuda:0" and result.equal(models.FEATURES)
