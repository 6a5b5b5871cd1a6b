"""The contract: each rule about what names a device gives the same result by every route."""

import functools
import io
import pickle

import pytest
import torch

import gpupickle
from gpupickle.patching import original_of
from tests import configs, models
from tests.support.savers import torch_saved


def in_block(load):
    def loads(data, device="auto"):
        with gpupickle.portable(device):
            return load(data)

    return loads


plain_loads = in_block(lambda data: pickle.loads(data))
ROUTES = {
    "dump": (configs.Holder, gpupickle.dumps, gpupickle.loads),
    "mixin": (configs.PortableHolder, pickle.dumps, plain_loads),
    "pickle file": (configs.Holder, pickle.dumps, gpupickle.loads),
    "torch file": (configs.Holder, torch_saved, gpupickle.loads),
    "portable pickle.loads": (configs.Holder, pickle.dumps, plain_loads),
    "portable torch.load": (
        configs.Holder,
        torch_saved,
        in_block(lambda data: torch.load(io.BytesIO(data), weights_only=False)),
    ),
}


@pytest.fixture(params=ROUTES)
def route(request, two_gpus):
    """A function that saves what `make` gives on a GPU machine, and one that loads it."""
    holder, dumps, loads = ROUTES[request.param]

    def load(data, **options):
        loaded = loads(data, **options)
        return loaded.before, loaded.after

    return lambda make: two_gpus(lambda: dumps(holder(make))), load


def config_of(kind):
    return lambda: kind(label="cuda", device="cuda")


def opened(config):
    return config() if isinstance(config, functools.partial) else config


@pytest.mark.parametrize("kind", configs.KINDS, ids=lambda kind: kind.__name__)
def test_a_device_attribute_follows_and_a_label_does_not(route, kind):
    save, load = route
    for config in load(save(config_of(kind))):
        assert type(original_of(config)) is type(config_of(kind)())  # a partial is redirected
        assert opened(config).device == "cpu"
        assert opened(config).label == "cuda"


@pytest.mark.parametrize("kind", configs.KINDS, ids=lambda kind: kind.__name__)
def test_an_attribute_is_mapped_only_once(route, two_gpus, kind):
    save, load = route
    data, swap = save(config_of(kind)), {"cuda:0": "cuda:1", "cuda:1": "cuda:0"}
    devices = two_gpus(lambda: [opened(config).device for config in load(data, device=swap)])
    assert devices == ["cuda:1", "cuda:1"]


@pytest.mark.parametrize("kind", configs.KINDS, ids=lambda kind: kind.__name__)
def test_plain_pickle_finds_the_cpu_in_a_file_of_ours(one_gpu, kind):
    loaded = pickle.loads(one_gpu(lambda: gpupickle.dumps(configs.Holder(config_of(kind)))))
    assert opened(loaded.before).device == "cpu"
    assert opened(loaded.before).label == "cuda"


def test_the_item_of_an_attr_dict_follows_with_its_attribute(route):
    save, load = route
    for config in load(save(config_of(configs.AttrDict))):
        assert config["device"] == "cpu"


def test_a_plain_dict_is_data(route):
    save, load = route
    for config in load(save(config_of(dict))):
        assert config == {"label": "cuda", "device": "cuda"}


def test_named_tuples_follow_within_one_another(route):
    save, load = route
    data = save(lambda: [(configs.Named(configs.Named("x", "cuda"), "cuda"),)])
    for ((config,),) in load(data):
        assert config == (("x", "cpu"), "cpu")


def test_a_device_object_follows(route):
    save, load = route
    for devices in load(save(lambda: [torch.device("cuda:0"), torch.device("meta")])):
        assert devices == [torch.device("cpu"), torch.device("meta")]


def test_a_data_parallel_predicts(route):
    save, load = route
    for parallel in load(save(lambda: torch.nn.DataParallel(models.MLP().cuda()))):
        assert parallel(models.FEATURES).equal(models.MLP()(models.FEATURES))


def test_a_capturable_optimizer_steps(route):
    def make(device="cuda"):
        model = models.Tied().to(device)
        return model, torch.optim.Adam(model.parameters(), capturable=device == "cuda")

    save, load = route
    for model, optimizer in load(save(make)):
        assert models.outputs(model, optimizer) == models.outputs(*make("cpu"))
        assert optimizer.defaults["capturable"] is False


def test_saving_leaves_the_live_config_alone(one_gpu):
    def save():
        holder = configs.Holder(lambda: [config_of(kind)() for kind in configs.KINDS])
        gpupickle.dumps(holder)
        return {type(opened(config).device) for config in holder.before}

    assert one_gpu(save) == {str}


@pytest.mark.parametrize("kind", [configs.Named, configs.FrozenSlotted, configs.Pydantic])
def test_convert_keeps_the_marks(one_gpu, tmp_path, kind):
    data = one_gpu(lambda: gpupickle.dumps(configs.Holder(config_of(kind))))
    gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl")
    assert gpupickle.load(tmp_path / "new.pkl").before.device == "cpu"
