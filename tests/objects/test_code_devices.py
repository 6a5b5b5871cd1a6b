"""A script's own `device` follows the arrays, wherever stored code has it."""

import inspect
import pickle

import pytest

import gpupickle
from tests.support.workers import script

PROGRAM = """
import cloudpickle, gpupickle, torch
device, DEVICE, label = "cuda", "cuda:0", "cuda"

def make(device):
    return lambda x: x.to(device)

class Net(torch.nn.Module):
    out_device, name = "cuda", "cuda"
    def __init__(self):
        super().__init__()
        self.weight, self.move = torch.nn.Parameter(torch.ones(2)), make("cuda")
    def forward(self, x, to_device="cuda", tag="cuda", *, device="cuda"):
        x = self.move(helper(x)).to(to_device).to(device).to(self.out_device)
        return (x @ self.weight).item(), (label, tag, self.name)

def helper(x):
    return x.to(device).to(DEVICE)

class Mixed(torch.nn.Linear):
    @torch.autocast("cuda")
    def forward(self, x):
        return super().forward(x)

gpupickle.dump(Mixed(2, 1).cuda(), "mixed.ours")
with open("mixed.theirs", "wb") as file:
    cloudpickle.dump(Mixed(2, 1).cuda(), file)
gpupickle.dump(Net().cuda(), "ours")
with open("theirs", "wb") as file:
    cloudpickle.dump(Net().cuda(), file)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    script(PROGRAM, gpus=1, cwd=(path := tmp_path_factory.mktemp("script")))
    return path


@pytest.mark.parametrize(
    ("name", "loads"),
    [("ours", gpupickle.loads), ("ours", pickle.loads), ("theirs", gpupickle.loads)],
)
def test_globals_defaults_closures_and_class_attributes_follow(folder, name, loads):
    import torch

    result, labels = loads((folder / name).read_bytes())(torch.ones(2))
    assert result == 2
    assert labels == ("cuda", "cuda", "cuda")


@pytest.mark.parametrize("name", ["ours", "theirs"])
def test_they_stay_where_the_gpu_is(folder, one_gpu, name):
    assert one_gpu(lambda: gpupickle.load(folder / name).out_device) == "cuda"


@pytest.mark.parametrize("name", ["mixed.ours", "mixed.theirs"])
def test_a_decorators_autocast_is_for_the_gpu_alone(folder, one_gpu, name):
    import torch

    def is_enabled():
        forward = type(gpupickle.load(folder / name)).forward
        return inspect.getclosurevars(forward).nonlocals["autocast_instance"]._enabled

    assert gpupickle.load(folder / name)(torch.ones(2)).dtype == torch.float32
    assert one_gpu(is_enabled)
