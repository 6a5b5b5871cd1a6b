"""`weights` and `set_weights`."""

import io
import pickle

import joblib
import numpy as np
import pytest
import torch
from torch import nn

import gpupickle
from tests import models, nets
from tests.estimators import Ridge, X, Y
from tests.support.savers import torch_saved


def blank(model):
    for parameter in model.parameters():
        parameter.detach().copy_(torch.zeros(parameter.shape))
    return model


def test_torch_names_are_the_state_dict_keys_and_values_are_copies():
    model = nn.Sequential(models.Tied(), nn.BatchNorm1d(2), nn.LSTM(2, 2))
    found = gpupickle.weights(model)
    assert list(found) == list(model.state_dict())
    assert all(np.array_equal(found[name], tensor) for name, tensor in model.state_dict().items())
    found["1.weight"][:] = 5
    assert model[1].weight.tolist() == [1, 1]


def test_weights_are_set_in_place_on_their_devices(two_gpus):
    def run():
        model = blank(models.Tied()).spread()
        pointers = [parameter.data_ptr() for parameter in model.parameters()]
        assert gpupickle.set_weights(model, models.Tied().cuda()) == []
        assert pointers == [parameter.data_ptr() for parameter in model.parameters()]
        return models.outputs(model)

    assert two_gpus(run) == models.outputs(models.Tied())


@pytest.mark.parametrize("library", ["numpy", "cupy", "jax"])
def test_an_estimators_arrays_keep_their_library(one_gpu, library):
    def run():
        target = Ridge(1e4, library).fit(X, Y)
        kind = type(target.layers_[0]["w"])
        gpupickle.set_weights(target, gpupickle.weights(Ridge(library=library).fit(X, Y)))
        assert type(target.layers_[0]["w"]) is kind
        return target.decision_function(X)

    assert np.array_equal(one_gpu(run), Ridge().fit(X, Y).decision_function(X))


def test_a_skorch_net_takes_weights_from_its_own_file(tmp_path):
    source, target = nets.fitted_pipeline(), nets.fitted_pipeline()
    blank(target[-1].module_)
    joblib.dump(source, tmp_path / "file")
    assert "module_.layers.0.weight" in gpupickle.weights(source[-1])
    gpupickle.set_weights(target, tmp_path / "file")
    assert np.array_equal(target.predict_proba(X), source.predict_proba(X))


def test_a_mismatch_lists_everything_and_changes_nothing():
    model, offered = blank(models.MLP()), gpupickle.weights(models.MLP())
    offered["spare"] = offered.pop("layers.0.bias")
    offered["layers.2.bias"] = np.zeros(7)
    with pytest.raises(gpupickle.GPUPickleError) as caught:
        gpupickle.set_weights(model, offered)
    for line in "layers.0.bias: missing", "spare: extra", "layers.2.bias: has shape (7,)":
        assert line in str(caught.value)
    assert not any(parameter.any() for parameter in model.parameters())

    skipped = gpupickle.set_weights(model, offered, strict=False)
    assert sorted(skipped) == ["layers.0.bias", "layers.2.bias", "spare"]
    assert model.layers[0].weight.equal(models.MLP().layers[0].weight)


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps, torch_saved])
@pytest.mark.parametrize("cls", [models.Tied, models.PortableTied])
def test_a_file_gives_the_same_names_without_torch_or_the_class(
    two_gpus, no_frameworks, dumps, cls
):
    data = two_gpus(lambda: dumps(cls().spread()))
    found = no_frameworks(lambda: gpupickle.weights(io.BytesIO(data)))
    assert list(found) == list(cls().state_dict())
    assert {type(array) for array in found.values()} == {np.ndarray}
    gpupickle.set_weights(model := blank(cls()), found)
    assert models.outputs(model) == models.outputs(cls())


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps, torch_saved])
def test_a_file_gives_the_values_that_a_live_tensor_has(dumps):
    grid = torch.arange(6.0).reshape(2, 3)
    tensors = {
        "conj": (grid * 1j).conj(),
        "neg": (grid * 1j).conj().imag,
        "bfloat16": grid.bfloat16(),
        "float8": grid.to(torch.float8_e5m2),
        "quantized": torch.quantize_per_tensor(grid, 0.5, 2, torch.qint8),
        "channels": torch.quantize_per_channel(grid, grid[1], torch.arange(3), 1, torch.quint8),
        "attributes": nn.Parameter(grid),
    }
    tensors["attributes"].note = 1
    stored, live = gpupickle.weights(io.BytesIO(dumps(tensors))), gpupickle.weights(tensors)
    assert {k: (v.dtype, v.tolist()) for k, v in stored.items()} == {
        k: (v.dtype, v.tolist()) for k, v in live.items()
    }


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_names_match_across_a_wrappers_prefix(wrap):
    for target, source in (models.MLP(), wrap(models.MLP())), (wrap(models.MLP()), models.MLP()):
        gpupickle.set_weights(blank(target), source.state_dict())
        assert gpupickle.unwrap(target)(models.FEATURES).equal(models.MLP()(models.FEATURES))
