"""Several nets in one pickle keep what they share, and their owner."""

import io
import pickle
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import torch

import gpupickle
from gpupickle import PortableNet
from tests.mixin.test_mixin import Box, on_gpu
from tests.mixin.test_overrides import moved as moved


class Head(PortableNet, torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.device = layer, "cuda:0"


def owner_of(count, **shared):
    owner = SimpleNamespace(nets=[])
    owner.nets += [Box(own=torch.ones(1000).cuda(), owner=owner, **shared) for _ in range(count)]
    return owner


def test_nets_that_share_a_layer_stay_tied(moved):
    def make():
        layer = torch.nn.Linear(2, 2).cuda()
        return torch.nn.ModuleDict({"actor": Head(layer), "critic": Head(layer)})

    nets = moved(make)
    assert nets.actor.layer is nets.critic.layer
    assert nets.critic.device == "cpu"


@pytest.mark.parametrize("first", [None, 0, 2], ids=["the owner", "a net", "the last net"])
def test_nets_keep_their_owner_whichever_is_saved(moved, first):
    def make():
        owner = owner_of(3, shared=on_gpu())
        return owner if first is None else owner.nets[first]

    loaded = moved(make)
    owner = loaded if first is None else loaded.owner
    assert first is None or owner.nets[first] is loaded
    assert all(net.owner is owner for net in owner.nets)
    assert all(net.shared is owner.nets[0].shared for net in owner.nets)


def test_each_net_of_an_owner_is_stored_once(one_gpu):
    assert one_gpu(lambda: len(pickle.dumps(owner_of(50)))) < 50 * 4000 * 1.25


def test_the_work_grows_in_step_with_the_number_of_nets(monkeypatch):
    def parts_met(count):
        owner, met = SimpleNamespace(), []
        owner.nets = [Box(weight=np.ones(1), owner=owner) for _ in range(count)]
        monkeypatch.setattr("gpupickle.mixin.division._needs_us", lambda *args: met.append(1))
        pickle.dumps(owner)
        return len(met)

    assert parts_met(200) <= 10 * parts_met(20)


def test_a_net_within_another_and_beside_it_is_one_net(moved):
    def make():
        outer = Box(inner=Box(weight=on_gpu()))
        return outer, outer.inner

    outer, inner = moved(make)
    assert outer.inner is inner


def test_picklers_that_are_alive_together_each_write_a_whole_file(one_gpu):
    def save():
        outer = Box(inner=Box(weight=(weight := on_gpu())))
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.dump(outer)
        between = pickle.dumps([outer.inner, outer.inner])
        pickler.dump(Box(weight=weight))
        return file.getvalue(), between

    both, between = one_gpu(save)
    unpickler = pickle.Unpickler(io.BytesIO(both))
    assert unpickler.load().inner.weight is unpickler.load().weight
    first, second = pickle.loads(between)
    assert first is second
    assert first.weight.tolist() == [0, 1, 2]


def test_the_weights_of_each_net_are_read_without_code(one_gpu):
    data = one_gpu(lambda: pickle.dumps(owner_of(2, shared=on_gpu())))
    assert gpupickle.weights(io.BytesIO(data))["nets.1.shared"].tolist() == [0, 1, 2]


def test_a_view_of_another_nets_array_is_warned_of(one_gpu):
    def save():
        weight = on_gpu()
        with pytest.warns(gpupickle.GPUPickleWarning, match="come back untied"):
            pickle.dumps([Box(weight=weight), Box(weight=weight[1:])])

    one_gpu(save)


def test_an_owner_with_arrays_of_its_own_is_warned_of(one_gpu):
    def save():
        owner = owner_of(3)
        owner.weight = on_gpu()
        with pytest.warns(gpupickle.GPUPickleWarning, match="Box.owner holds the net"):
            pickle.dumps(owner)

    one_gpu(save)


@pytest.mark.parametrize("length", [15, 90, 3000])
def test_a_chain_of_nets_may_have_any_length(tmp_path, length):
    net = None
    for _ in range(length):
        net = Box(after=net)
    joblib.dump(net, tmp_path / "chain")
    net = joblib.load(tmp_path / "chain")
    for _ in range(length):
        net = net.after
    assert net is None
