"""The usual ways in which a class takes part in its pickling all work on a `PortableNet`."""

import copy
import dataclasses
import io
import pickle

import joblib
import pytest
import torch

import gpupickle
from gpupickle import PortableNet
from tests.support.savers import joblib_saved, torch_saved

ROUTES = {
    "pickle": (pickle.dumps, pickle.loads),
    "protocol 0": (lambda obj: pickle.dumps(obj, 0), pickle.loads),
    "joblib": (joblib_saved, lambda data: joblib.load(io.BytesIO(data))),
    "torch": (torch_saved, lambda data: torch.load(io.BytesIO(data), weights_only=False)),
    "rescued": (pickle.dumps, gpupickle.loads),
    "dump": (gpupickle.dumps, gpupickle.loads),
}


@pytest.fixture(params=ROUTES)
def moved(request, one_gpu):
    """Saves what a function makes on a GPU machine, and loads it here."""
    dumps, loads = ROUTES[request.param]
    return lambda make: loads(one_gpu(lambda: dumps(make())))


def on_gpu():
    return torch.arange(3.0).cuda()


class Net(PortableNet):
    def __init__(self, weight):
        self.weight, self.token, self.device = weight, "secret", str(weight.device)


class Editing(Net):
    def __getstate__(self):
        state = dict(super().__getstate__())
        del state["token"]
        return {**state, "version": 7}

    def __setstate__(self, state):
        state.setdefault("added", state["version"] + 1)
        super().__setstate__(state)


class Updating(Net):
    def __setstate__(self, state):
        self.__dict__.update(state)


class Copying(Net):
    def __getstate__(self):
        return self.__dict__.copy()


class Reducing(Net):
    def __reduce__(self):
        return type(self), (self.weight,)


class ReducingByProtocol(Net):
    def __reduce_ex__(self, protocol):
        return type(self), (self.weight,)


class EditingItsReduction(Net):
    def __reduce_ex__(self, protocol):
        make, args, state, *rest = super().__reduce_ex__(protocol)
        return make, args, {**state, "edits": state.get("edits", 0) + 1}, *rest


class Inheriting(EditingItsReduction):
    pass


OWN_REDUCE_EX = [ReducingByProtocol, EditingItsReduction, Inheriting]


class Setting(Net):
    def __reduce__(self):
        return object.__new__, (type(self),), self.weight, None, None, Net.__init__


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen(PortableNet):
    weight: object
    device: str = "cuda:0"


class Table(PortableNet, dict):
    pass


class Stack(PortableNet, list):
    pass


@pytest.mark.parametrize(
    "cls", [Editing, Updating, Copying, Reducing, Setting, Frozen, *OWN_REDUCE_EX]
)
def test_the_weights_and_the_device_arrive(moved, cls):
    net = moved(lambda: cls(on_gpu()))
    assert type(net) is cls
    assert net.weight.tolist() == [0, 1, 2]
    assert net.device == "cpu"


def test_keys_are_dropped_added_and_migrated(moved):
    net = moved(lambda: Editing(on_gpu()))
    assert not hasattr(net, "token")
    assert net.version == 7
    assert net.added == 8


def test_the_items_of_a_dict_or_a_list_keep_their_ties(moved):
    def make():
        table = Table(weight=(weight := on_gpu()), stack=Stack([weight[1:]]))
        table.same, table["itself"] = weight, table
        return table

    table = moved(make)
    table["stack"][0][0] = 7
    assert table["weight"].tolist() == [0, 7, 2]
    assert table.same is table["weight"]
    assert table["itself"] is table


def test_the_arrays_are_found_without_the_class_and_in_safe_mode(one_gpu):
    data = one_gpu(lambda: pickle.dumps([Table(w=on_gpu()), Editing(on_gpu())]))
    assert gpupickle.weights(io.BytesIO(data)).keys() == {"0.w", "1.weight"}
    table, net = gpupickle.loads(data, safe=True, trusted=[Table, Editing])
    assert table["w"].tolist() == net.weight.tolist() == [0, 1, 2]


def test_safe_mode_restores_nothing_else_as_a_net():
    data = pickle.dumps(Net(torch.ones(1)), 2)
    with pytest.raises(gpupickle.UnsafeError, match="as a PortableNet"):
        gpupickle.loads(data, safe=True, rename={f"{__name__}.Net": "argparse.Namespace"})


@pytest.mark.parametrize("cls", OWN_REDUCE_EX)
def test_a_reduce_ex_of_its_own_runs_once_and_keeps_what_is_shared(moved, cls):
    def make():
        net = cls(torch.nn.Parameter(on_gpu()))
        return net, torch.optim.SGD([net.weight])

    net, optimizer = moved(make)
    assert optimizer.param_groups[0]["params"][0] is net.weight
    assert getattr(net, "edits", 1) == 1


class Version1:
    """Pickles as a net of this class did while the state had version 1."""

    def __init__(self, cls, **added):
        self.reduced = object.__new__, (cls,), {**Net(torch.ones(1)).__getstate__(), **added}

    def __reduce__(self):
        return self.reduced


def test_a_state_of_version_1_keeps_the_keys_that_were_added_to_it():
    net = pickle.loads(pickle.dumps(Version1(Net, extra=5)))
    assert net.weight.tolist() == [1]
    assert net.extra == 5


def test_load_unpacks_a_state_of_version_1_that_setstate_took_for_attributes():
    net = gpupickle.loads(pickle.dumps(Version1(Updating)))
    assert vars(net).keys() == {"weight", "token", "device"}


class Counted(Net):
    def __deepcopy__(self, memo):
        self.__deepcopy__ = None
        twin = copy.deepcopy(self, memo)
        del self.__deepcopy__
        return twin


def test_a_deepcopy_of_its_own_may_fall_back_on_the_default():
    assert copy.deepcopy(Counted(torch.ones(1))).weight.tolist() == [1]
