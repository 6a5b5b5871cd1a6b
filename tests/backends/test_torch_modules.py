"""Modules that torch cannot pickle as they are."""

import io
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize

import gpupickle
from tests import models
from tests.support.savers import torch_saved
from tests.support.workers import fresh

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
X = models.FEATURES
IMAGE = torch.linspace(0, 1, 16).reshape(1, 1, 4, 4)


def converted(data, folder):
    gpupickle.convert(io.BytesIO(data), folder / "new.pkl")
    return pickle.loads((folder / "new.pkl").read_bytes())


@pytest.fixture(params=["load", "pickle.load", "convert"])
def loads(request, tmp_path):
    ways = {"load": gpupickle.loads, "pickle.load": pickle.loads}
    return ways.get(request.param, lambda data: converted(data, tmp_path))


def parametrized():
    model = models.MLP()
    parametrizations.weight_norm(model.layers[0])
    parametrizations.spectral_norm(model.layers[2])
    parametrize.register_parametrization(model.layers[2], "bias", nn.Tanh())
    return model.eval()


def test_a_parametrized_module_predicts_and_trains(one_gpu, loads):
    data = one_gpu(lambda: gpupickle.dumps(parametrized().cuda()))
    loaded, expected = loads(data), parametrized()
    for model in loaded, expected:
        model(X)[0, 0].backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert loaded(X).equal(expected(X))
    assert list(gpupickle.weights(io.BytesIO(data))) == list(expected.state_dict())
    assert not parametrize.is_parametrized(nn.Linear(1, 1))


def test_weight_norm_still_takes_the_keys_of_its_old_form():
    layer = gpupickle.loads(gpupickle.dumps(parametrized())).layers[0]
    layer.load_state_dict(
        {"weight_g": torch.zeros(5, 1), "weight_v": torch.ones(5, 4), "bias": torch.zeros(5)}
    )
    assert not layer.weight.any()
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


def quantized():
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(1, 2, 3), quantization.DeQuantStub())
    model.eval().qconfig = quantization.get_default_qconfig("x86")
    (prepared := quantization.prepare(model))(IMAGE)
    return quantization.convert(prepared)


def test_a_quantized_convolution_predicts(loads):
    model = quantized()
    assert loads(gpupickle.dumps(model)).eval()(IMAGE).equal(model(IMAGE))
    assert gpupickle.loads(torch_saved(model)).eval()(IMAGE).equal(model(IMAGE))


def test_a_sync_batch_norm_with_its_own_group_runs_in_one_process(tmp_path):
    def make():
        return nn.Sequential(models.MLP(), nn.BatchNorm1d(2))

    def save():
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
        )
        group = torch.distributed.new_group([0])
        return gpupickle.dumps(nn.SyncBatchNorm.convert_sync_batchnorm(make(), group).cuda())

    loaded = gpupickle.loads(fresh(save, gpus=1, env={"GLOO_SOCKET_IFNAME": "lo"}))
    assert loaded.train()(X).equal(make().train()(X))


def test_an_exported_program_is_refused_with_the_way_to_save_it():
    with pytest.raises(gpupickle.SaveError, match=r"torch\.export\.save"):
        gpupickle.dumps(torch.export.export(models.MLP(), (X,)))


class TestTorchScript:
    @staticmethod
    def archive(module):
        torch.jit.save(module, file := io.BytesIO())
        return file.getvalue()

    @pytest.fixture(scope="class")
    def data(self, one_gpu):
        return one_gpu(lambda: TestTorchScript.archive(torch.jit.script(models.MLP().cuda())))

    def test_an_archive_follows_the_placement_rules(self, data, two_gpus):
        assert gpupickle.loads(data)(X).equal(models.MLP()(X))
        assert two_gpus(lambda: models.devices(gpupickle.loads(data))) == {"layers": "cuda:0"}
        assert two_gpus(lambda: models.devices(gpupickle.loads(data, device=1))) == {
            "layers": "cuda:1"
        }

    @pytest.mark.parametrize(
        "load", [lambda f: torch.jit.load(f), lambda f: torch.load(f, weights_only=False)]
    )
    def test_torchs_own_loaders_open_it_in_a_block(self, data, load):
        with gpupickle.portable():
            assert load(io.BytesIO(data))(X).equal(models.MLP()(X))

    def test_it_never_runs_in_safe_mode(self, data):
        ours = gpupickle.dumps(torch.jit.script(models.MLP()))
        trusted = [*gpupickle.inspect(io.BytesIO(ours))["unsafe"]]
        for file in data, ours:
            with pytest.raises(gpupickle.UnsafeError):
                gpupickle.loads(file, safe=True, trusted=trusted)

    def test_damage_is_found(self, data):
        weights = models.MLP().layers[0].weight.detach().numpy().tobytes()
        with pytest.raises(gpupickle.DamagedFileError):
            gpupickle.loads(data.replace(weights, weights[::-1]))

    @pytest.mark.parametrize(
        "compile_it", [torch.jit.script, lambda m: torch.jit.trace(m, X)], ids=["script", "trace"]
    )
    def test_a_scripted_part_trains_on_with_its_optimizer(self, one_gpu, loads, compile_it):
        def make(device):
            model = nn.Sequential(compile_it(models.MLP()), nn.Tanh()).to(device)
            return torch.optim.SGD(model.parameters(), lr=1), model

        loaded = loads(one_gpu(lambda: gpupickle.dumps(make("cuda"))))
        for optimizer, model in loaded, (expected := make("cpu")):
            model(X)[0, 0].backward()
            optimizer.step()
        assert loaded[1](X).equal(expected[1](X))
        assert not loaded[1](X).equal(make("cpu")[1](X))

    def test_weights_are_stored_once_and_the_live_module_keeps_them(self):
        rnn = torch.jit.script(nn.LSTM(256, 256))
        x = torch.ones(2, 256)
        expected = rnn.forward__0(x, None)[0]
        data = gpupickle.dumps(rnn)
        assert len(data) < 1.1 * sum(weight.nbytes for weight in rnn.parameters())
        assert gpupickle.loads(data).forward__0(x, None)[0].equal(expected)
        assert rnn.forward__0(x, None)[0].equal(expected)
        assert set(rnn.state_dict()) <= set(gpupickle.weights(io.BytesIO(data)))

    def test_a_function(self, loads):
        function = torch.jit.trace(torch.tanh, X)
        assert loads(gpupickle.dumps(function))(X).equal(X.tanh())
