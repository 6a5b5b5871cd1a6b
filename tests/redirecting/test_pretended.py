"""A loaded model is on the pretended GPU: it is not held twice, and its transfers copy."""

import io
import pickle

import joblib
import numpy as np
import pytest
import torch

import gpupickle


class Net(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2).to(device)
        self.large = torch.arange(300_000.0).to(device)
        self.on_host = torch.ones(2)
        self.device, self.main_device = device, torch.device(device)

    def copied_by(self, move):
        tensors = {"layer": self.layer.weight, "large": self.large, "on_host": self.on_host}
        return {name for name, t in tensors.items() if move(self, t).data_ptr() != t.data_ptr()}

    def brightness(self, image, move):
        x = move(self, torch.from_numpy(image))
        x /= 255
        return x.mean().item()


class Portable(gpupickle.PortableNet, Net):
    pass


MOVES = {
    "cuda": lambda net, x: x.cuda(),
    "a string that has followed the arrays": lambda net, x: x.to(net.device),
    "a device that has followed them": lambda net, x: x.to(net.main_device),
    "the device of a weight": lambda net, x: x.to(net.layer.weight.device),
    "as_tensor": lambda net, x: torch.as_tensor(x, device=net.device),
}
ROUTES = {
    "ours": (Net, gpupickle.dump),
    "torch": (Net, torch.save),
    "pickle": (Net, pickle.dump),
    "mixin": (Portable, joblib.dump),
}


@pytest.fixture(scope="module", params=ROUTES)
def data(request, one_gpu):
    def save(cls, dump):
        dump(cls("cuda:0"), buffer := io.BytesIO())
        return buffer.getvalue()

    return one_gpu(save, *ROUTES[request.param])


@pytest.mark.parametrize("move", MOVES)
def test_only_what_was_on_the_host_is_copied_to_the_gpu(data, move):
    net = gpupickle.loads(data, redirect=True)
    assert net.copied_by(MOVES[move]) == {"on_host"}
    image = np.full(4, 255, "float32")
    assert [net.brightness(image, MOVES[move]) for _ in range(2)] == [1, 1]


def test_what_was_on_the_gpu_is_copied_to_the_host(data):
    net = gpupickle.loads(data, redirect=True)
    assert net.copied_by(lambda net, x: x.cpu()) >= {"layer", "large"}


def test_a_load_before_the_scope_counts_too(data):
    net = gpupickle.loads(data, redirect=False)
    with gpupickle.redirect():
        assert net.copied_by(MOVES["cuda"]) == {"on_host"}


def test_weights_that_were_saved_from_the_host_are_not_held_twice():
    net = gpupickle.loads(gpupickle.dumps(Net("cpu")), redirect=True)
    address = net.layer.weight.data_ptr()
    assert net.cuda().layer.weight.data_ptr() == address
