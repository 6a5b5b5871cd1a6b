"""What a load does for the model after its arrays have moved."""

import argparse
import io
import pickle
import warnings

import pytest
import torch

import gpupickle
from gpupickle.backends.torch import storage
from tests import models
from tests.configs import Blobbed, Model
from tests.support.savers import torch_saved

DUMPS = pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps, torch_saved])


@DUMPS
@pytest.mark.parametrize(
    ("attributes", "shown"),
    [
        ({"use_cuda": True}, "use_cuda = True"),
        ({"device": "cuda"}, "device = 'cuda'"),  # no array was there, so it does not follow
        ({"config": {"device": "cuda:1"}}, "config['device'] = 'cuda:1'"),
        ({"args": argparse.Namespace(gpu_ids=[0])}, "args.gpu_ids[0] = 0"),
        ({"settings": {"accelerator": "gpu"}}, "settings['accelerator'] = 'gpu'"),
        ({"n_gpu": 2}, "n_gpu = 2"),
    ],
)
def test_a_models_setting_for_an_absent_gpu_gets_one_warning_unless_it_is_redirected(
    dumps, attributes, shown
):
    with pytest.warns(gpupickle.GPUPickleWarning) as caught:
        data = dumps({"net": Model(**attributes)})
        loaded = gpupickle.loads(data, redirect=False)
        assert vars(gpupickle.loads(data)["net"]) == attributes
    (warning,) = caught
    assert f"obj['net'].{shown}" in str(warning.message)
    assert "redirect=True" in str(warning.message)
    assert vars(loaded["net"]) == attributes


@pytest.mark.parametrize(
    "obj",
    [
        {"device": "cuda", "args": argparse.Namespace(use_cuda=True), "model": Model()},
        Model(use_cuda=False, no_cuda=True, gpu=-1, n_gpu=0, device="cpu"),
        Model(
            label="cuda",
            classes=["cuda", "gpu"],
            vocabulary={"word": 1, "gpu": 2},
            gpu_memory=8,
            use_static_cuda_launcher=True,
        ),
    ],
)
def test_a_checkpoints_notes_and_a_models_other_values_get_none(obj):
    with warnings.catch_warnings(record=True) as caught:
        gpupickle.loads(gpupickle.dumps(obj), redirect=False)
    assert not caught


def test_a_gpu_that_is_here_gets_none(one_gpu):
    def load(index):
        with warnings.catch_warnings(record=True, action="always") as caught:
            gpupickle.loads(gpupickle.dumps(Model(use_cuda=True, device_id=index)), redirect=False)
        return len(caught)

    assert [one_gpu(load, 0), one_gpu(load, 3)] == [0, 1]


def in_block_with_weights_only(data):
    with gpupickle.portable():
        return torch.load(io.BytesIO(data), weights_only=True)


@pytest.mark.parametrize("flag", ["capturable", "fused"])
@pytest.mark.parametrize(
    ("dumps", "loads"),
    [
        (gpupickle.dumps, gpupickle.loads),
        (torch_saved, gpupickle.loads),
        (torch_saved, in_block_with_weights_only),
    ],
)
def test_an_optimizers_state_dict_resumes_on_the_cpu(two_gpus, flag, dumps, loads):
    def save():
        model, optimizer = models.trained_on_gpus()
        state = optimizer.state_dict()
        state["param_groups"][0][flag] = True
        data = dumps({"model": model.state_dict(), "optimizer": state})
        assert loads(data)["optimizer"]["param_groups"][0][flag] is True
        return data

    checkpoint, model = loads(two_gpus(save)), models.Tied()
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    expected = torch.tensor(models.outputs(*models.trained()))
    torch.testing.assert_close(torch.tensor(models.outputs(model, optimizer)), expected)


@DUMPS
def test_a_setstate_that_calls_torch_load(two_gpus, dumps):
    def where(data):
        net = gpupickle.loads(data, device="cuda:1")
        return net.device, models.devices(net)

    data, before = two_gpus(lambda: dumps(Blobbed("cuda"))), torch.load.__code__
    assert gpupickle.loads(data)(models.FEATURES).equal(models.MLP()(models.FEATURES))
    assert torch.load.__code__ is before
    assert two_gpus(where, data) == ("cuda:1", {"line": "cuda:1"})


@pytest.fixture
def mps(monkeypatch):
    """Imitates an Apple laptop. Its tensors are the CPU's, and the dtypes sent there are noted."""
    sent, empty = [], torch.empty

    def empty_on_mps(*args, **options):
        if str(options.get("device")).startswith("mps"):
            if options["dtype"] is torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            sent.append(options["dtype"])
            options["device"] = "cpu"
        return empty(*args, **options)

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "empty", empty_on_mps)
    storage._geometry.cache_clear()
    yield sent
    storage._geometry.cache_clear()


@DUMPS
def test_a_double_that_mps_cannot_hold_goes_to_the_cpu(one_gpu, mps, dumps):
    data = one_gpu(lambda: dumps([torch.ones(2).cuda(), torch.tensor(0.5).double().cuda()]))
    with pytest.warns(
        gpupickle.GPUPickleWarning, match="float64, which mps:0 lacks, is on the CPU"
    ):
        weight, loss = gpupickle.loads(data)
    assert weight.tolist() == [1, 1]
    assert loss.dtype is torch.float64
    assert torch.float32 in mps


def test_a_model_that_computes_with_doubles_goes_there_whole(one_gpu, mps):
    data = one_gpu(
        lambda: gpupickle.dumps(
            Model(w=torch.ones(2).cuda(), table=torch.ones(2).double().cuda(), device="cuda")
        )
    )
    with pytest.warns(gpupickle.GPUPickleWarning, match="float64"):
        assert gpupickle.loads(data).device == "cpu"
    assert not mps


def sparse_model():
    parts = (torch.tensor(part).cuda() for part in ([0, 1, 2], [1, 0], [3.0, 4.0]))
    links = torch.sparse_csr_tensor(*parts, (2, 2), check_invariants=False)
    return Model(w=torch.ones(2).cuda(), links=links)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_so_does_one_with_a_sparse_tensor(one_gpu, mps):
    with pytest.warns(gpupickle.GPUPickleWarning, match="sparse layout, which mps:0 lacks"):
        model = gpupickle.loads(one_gpu(lambda: gpupickle.dumps(sparse_model())))
    assert (model.links @ model.w).tolist() == [3, 4]
    assert not mps


def test_another_tools_sparse_tensor_leaves_a_gpu_that_lacks_it(one_gpu):
    def load():
        data = pickle.dumps(sparse_model()).replace(b"cuda:0", b"cuda:1")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "kind_of", lambda device: device.replace("cuda:0", "mps"))
            with pytest.warns(gpupickle.GPUPickleWarning, match="sparse layout"):
                model = gpupickle.loads(data)
        return model.w.is_cuda, (model.links @ torch.ones(2)).tolist()

    assert one_gpu(load) == (True, [3, 4])


def test_so_does_a_mixins_under_bare_pickle(one_gpu, mps):
    data = one_gpu(lambda: pickle.dumps(models.PortableTied().double().cuda()))
    with pytest.warns(gpupickle.GPUPickleWarning, match="float64"):
        assert {weight.dtype for weight in pickle.loads(data).parameters()} == {torch.float64}
    assert not mps


def test_the_parts_of_a_mixin_are_adapted_under_bare_pickle(two_gpus):
    def save():
        net = models.PortableTied().cuda()
        net.resume = models.trained_on_gpus()[1].state_dict()
        net.resume["param_groups"][0]["capturable"] = True
        return pickle.dumps(net)

    assert pickle.loads(two_gpus(save)).resume["param_groups"][0]["capturable"] is False


@DUMPS
def test_on_mps_nothing_is_captured_or_scattered(two_gpus, mps, dumps):
    def save():
        model = models.MLP().cuda()
        return dumps(
            (torch.nn.DataParallel(model), torch.optim.Adam(model.parameters(), capturable=True))
        )

    with pytest.warns(gpupickle.GPUPickleWarning, match="cuda:0 to mps:0"):
        parallel, optimizer = gpupickle.loads(two_gpus(save))
    assert parallel.device_ids == []
    assert optimizer.param_groups[0]["capturable"] is False
