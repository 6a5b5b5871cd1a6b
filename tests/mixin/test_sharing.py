"""Several nets in one pickle keep what they share, and their owner."""

import gc
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import torch

import gpupickle
from gpupickle import PortableNet
from tests import models
from tests.mixin.test_mixin import Box, on_gpu
from tests.mixin.test_overrides import ROUTES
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
        monkeypatch.setattr("gpupickle.mixin.split._needs_us", lambda *args: met.append(1))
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


VIEWS = {
    "transposed": (lambda w: w, lambda w: w.t()),
    "a part first": (lambda w: w[1:], lambda w: w),
    "overlapping parts": (lambda w: w[:2], lambda w: w[1:]),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_views_in_two_nets_stay_tied(moved, views):
    def make():
        weight = torch.arange(9.0).reshape(3, 3).cuda()
        return [Box(weight=torch.nn.Parameter(view(weight))) for view in views]

    loaded = [net.weight.data for net in moved(make)]
    live = torch.arange(9.0).reshape(3, 3)
    live = [view(live) for view in views]
    for first, _ in loaded, live:
        first.neg_()
    assert [each.tolist() for each in loaded] == [each.tolist() for each in live]


def test_they_stay_tied_on_a_gpu_and_through_convert(one_gpu, tmp_path):
    def save():
        data = pickle.dumps([Box(weight=(weight := on_gpu())), Box(weight=weight[1:])])
        whole, part = (net.weight for net in pickle.loads(data))
        return data, whole.is_cuda, part.data_ptr() - whole.data_ptr()

    data, *found = one_gpu(save)
    assert found == [True, 4]
    gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl")
    whole, part = gpupickle.load(tmp_path / "new.pkl")
    whole.weight[1] = 7
    assert part.weight.tolist() == [7, 2]


def test_a_view_that_cannot_be_tied_is_refused(one_gpu):
    def save():
        weight = pytest.importorskip("cupy").asarray(np.ones(4))
        with pytest.raises(gpupickle.SaveError, match="would load untied"):
            pickle.dumps([Box(weight=weight), Box(weight=weight[1:])])
        return pickle.dumps([Box(weight=weight[:2]), Box(weight=weight[2:])])

    assert pickle.loads(one_gpu(save))[1].weight.tolist() == [1, 1]


class Staging(Box):
    def __getstate__(self):
        self.view.copy_(self.values)
        return {"view": self.view}


def test_nets_that_refill_one_buffer_keep_their_own_values(moved):
    def make():
        stage = on_gpu()
        return [Staging(view=stage[:], values=torch.full([3], n)) for n in (1.0, 2.0)]

    assert [net.view.tolist() for net in moved(make)] == [[1] * 3, [2] * 3]


class Owner:
    pass


class SlottedOwner:
    __slots__ = ("device", "nets", "weight")


@pytest.mark.parametrize("cls", [Owner, SlottedOwner, SimpleNamespace])
@pytest.mark.parametrize("first", [None, 0, 1], ids=["the owner", "a net", "the last net"])
def test_an_owner_with_arrays_of_its_own_is_one_object(one_gpu, cls, first):
    def save():
        owner = cls()
        owner.weight, owner.device = on_gpu(), "cuda:0"
        owner.nets = [Box(owner=owner, same=owner.weight) for _ in range(2)]
        return pickle.dumps(owner if first is None else owner.nets[first])

    data = one_gpu(save)
    loaded = gpupickle.loads(data) if first is None else pickle.loads(data)
    owner = loaded if first is None else loaded.owner
    assert first is None or owner.nets[first] is loaded
    assert all(net.owner is owner and net.same is owner.weight for net in owner.nets)
    assert (owner.weight.tolist(), owner.device) == ([0, 1, 2], "cpu")


def test_the_owner_may_be_a_dict(moved):
    def make():
        run = {"net": Box(), "weight": on_gpu()}
        run["net"].run = run
        return run

    run = moved(make)
    assert run["net"].run is run


@pytest.mark.parametrize("is_first", [False, True], ids=["after the net", "before it"])
@pytest.mark.parametrize("dumps", [dumps for dumps, _ in ROUTES.values()], ids=ROUTES)
def test_an_optimizer_beside_a_gpu_net_still_trains_it(two_gpus, dumps, is_first):
    def save():
        model, optimizer = models.trained_on_gpus(models.PortableTied)
        run = [("model", model), ("head", model.head), ("optimizer", optimizer)]
        return dumps(dict(reversed(run) if is_first else run))

    def resume(data):
        run = gpupickle.loads(data)
        assert run["head"] is run["model"].head
        return models.devices(run["model"]), models.outputs(run["model"], run["optimizer"])

    data, expected = two_gpus(save), models.outputs(*models.trained())
    assert resume(data) == ({"embed": "cpu", "body": "cpu"}, expected)
    assert two_gpus(resume, data) == ({"embed": "cuda:0", "body": "cuda:1"}, expected)


def test_an_optimizer_that_holds_only_the_nets_arrays_needs_no_gpu(moved):
    def make():
        net = Head(torch.nn.Linear(2, 2).cuda())
        return net, torch.optim.SGD(net.parameters(), 0.1)

    net, optimizer = moved(make)
    assert optimizer.param_groups[0]["params"][0] is net.layer.weight


def test_the_nets_own_optimizer_follows_parameters_that_were_pickled_before_it(two_gpus):
    def save():
        model, model.optimizer = models.trained_on_gpus(models.PortableTied)
        return pickle.dumps([list(model.parameters()), model])

    data = two_gpus(save)
    trusted = [models.PortableTied]
    for parameters, model in (
        gpupickle.loads(data),
        gpupickle.loads(data, safe=True, trusted=trusted),
    ):
        assert parameters[0] is model.embed.weight
        assert models.outputs(model, model.optimizer) == models.outputs(*models.trained())


def test_multiprocessing_gets_a_copy_of_a_lone_net(one_gpu):
    data = one_gpu(lambda: bytes(ForkingPickler.dumps(Box(weight=on_gpu()))))
    assert pickle.loads(data).weight.tolist() == [0, 1, 2]


def test_a_save_that_fails_while_objects_are_shown_spoils_no_later_one(one_gpu):
    def save():
        net, kept = Box(weight=on_gpu()), []

        class Failing(pickle.Pickler):
            def persistent_id(self, obj):
                if obj is net.weight:
                    raise KeyboardInterrupt

        kept.append(pickler := Failing(io.BytesIO()))
        with pytest.raises(KeyboardInterrupt) as caught:
            pickler.dump(net)
        data = pickle.dumps([net.weight, net])
        del caught, pickler, kept
        gc.collect()
        return data, torch.Tensor.__reduce_ex__.__code__.co_filename

    data, filename = one_gpu(save)
    weight, net = gpupickle.loads(data)
    assert weight is net.weight and weight.tolist() == [0, 1, 2]
    assert "gpupickle" not in filename.rpartition("site-packages")[2]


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
