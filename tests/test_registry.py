import pickle
import threading

import numpy as np
import pytest

import gpupickle
from gpupickle import registry


class Tile:
    """An array type of someone else's, on a kind of device that gpupickle has not heard of."""

    def __init__(self, values, device):
        self.values, self.device = values, device

    def __reduce__(self):
        raise TypeError("holds a handle")


class Guarded:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()


class MoreGuarded(Guarded):
    pass


class Net(gpupickle.PortableNet):
    def __init__(self, **parts):
        vars(self).update(parts)


@pytest.fixture(autouse=True)
def _no_registrations(monkeypatch):
    for rules in registry.TYPE_RULES, registry.NAME_RULES, registry.BACKENDS:
        monkeypatch.setattr(rules, "user", {})


def register_tile():
    gpupickle.register_array(Tile, lambda tile: (tile.values, tile.device), Tile)


def portably(obj):
    with gpupickle.portable():
        return pickle.dumps(obj)


SAVERS = [gpupickle.dumps, portably, lambda obj: pickle.dumps(Net(inner=obj))]


@pytest.mark.parametrize("cls", [Guarded, f"{__name__}.Guarded"])
@pytest.mark.parametrize("dumps", SAVERS)
def test_a_reducer_covers_subclasses_wherever_we_save(cls, dumps):
    gpupickle.register_reducer(cls, lambda obj: (type(obj), (obj.value,)))
    loaded = pickle.loads(dumps(MoreGuarded(3)))
    loaded = getattr(loaded, "inner", loaded)
    assert (type(loaded), loaded.value) == (MoreGuarded, 3)


def test_a_users_reducer_beats_ours():
    import torch

    gpupickle.register_reducer("torch.Tensor", lambda tensor: (list, (tensor.tolist(),)))
    assert gpupickle.loads(gpupickle.dumps(torch.nn.Parameter(torch.ones(2)))) == [1, 1]


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_a_replacement_stands_for_a_name(dumps):
    data = dumps(MoreGuarded)
    gpupickle.register_replacement(f"{__name__}.MoreGuarded", Guarded)
    assert gpupickle.loads(data) is Guarded


def test_a_registered_array_gets_placement_ties_and_weights():
    register_tile()
    values = np.arange(6.0)
    net = Net(a=Tile(values, "ipu:1"), b=Tile(values[2:], "ipu:1"))
    data = gpupickle.dumps(net)

    loaded = gpupickle.loads(data)
    assert (type(loaded.a), loaded.a.device) == (Tile, "ipu:1")
    loaded.a.values[2] = -1
    assert loaded.b.values.tolist() == [-1, 3, 4, 5]
    assert gpupickle.loads(data, device={"ipu:1": "ipu:0"}).b.device == "ipu:0"
    assert pickle.loads(pickle.dumps(net)).a.device == "ipu:1"

    gpupickle.set_weights(loaded, gpupickle.weights(net))
    assert loaded.b.values.tolist() == [2, 3, 4, 5]


def test_a_registered_array_falls_back_to_numpy(no_frameworks):
    register_tile()
    data = gpupickle.dumps(Tile(np.arange(3), "cuda:0"))
    for loads in gpupickle.loads, pickle.loads:
        assert no_frameworks(loads, data).tolist() == [0, 1, 2]


def test_a_bad_registration_is_refused():
    with pytest.raises(gpupickle.GPUPickleError, match="class or a dotted name"):
        gpupickle.register_reducer(Guarded(1), print)
    with pytest.raises(gpupickle.GPUPickleError, match="from_host must be callable"):
        gpupickle.register_array(Tile, print, None)
