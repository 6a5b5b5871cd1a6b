"""Files that other people made on real GPUs. GPUPICKLE_CORPUS names their folder."""

import hashlib
import json
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import gpupickle
from gpupickle.objects.arrays import ArrayFinder
from tests.support.workers import CORPUS, HAS_CORPUS, REAL_CORPUS, needs_corpus

pytestmark = needs_corpus

MANIFEST = json.loads((REAL_CORPUS / "manifest.json").read_text()) if HAS_CORPUS else []
EACH_FILE = pytest.mark.parametrize("entry", MANIFEST, ids=lambda entry: entry["file"])


def assert_recorded(entry, arrays):
    found = {
        (hashlib.sha256(array.tobytes()).hexdigest(), array.shape, str(array.dtype))
        for array in arrays
    }
    assert {(a["sha256"], tuple(a["shape"]), a["dtype"]) for a in entry["device_arrays"]} <= found


@EACH_FILE
@pytest.mark.parametrize("machine", ["no_gpu", "no_frameworks"])
def test_load_gives_every_recorded_array(request, machine, entry):
    def load(path, count):
        with open(path, "rb") as file:
            loaded = [gpupickle.load(file, missing="stub") for _ in range(count)]
        return [found.accessor.get(found.array) for found in ArrayFinder(loaded).arrays.values()]

    count = entry["n_pickles"] if entry["container"] == "pickle" else 1
    assert_recorded(
        entry, request.getfixturevalue(machine)(load, REAL_CORPUS / entry["file"], count)
    )


@EACH_FILE
def test_weights_gives_them_with_no_framework_and_again_after_convert(
    no_frameworks, tmp_path, entry
):
    def both(path):
        gpupickle.convert(path, tmp_path / "new.pkl")
        assert gpupickle.inspect(path)["verdict"]
        return gpupickle.weights(path), gpupickle.weights(tmp_path / "new.pkl")

    before, after = no_frameworks(both, REAL_CORPUS / entry["file"])
    assert_recorded(entry, before.values())
    assert_recorded(entry, after.values())
    assert list(before) == list(after)


@pytest.mark.parametrize(
    "entry", [e for e in MANIFEST if "bare" in e["file"]], ids=lambda e: e["file"]
)
def test_bare_arrays_need_no_option(no_frameworks, entry):
    assert_recorded(entry, [no_frameworks(gpupickle.load, REAL_CORPUS / entry["file"])])


@pytest.mark.parametrize("name", ["mnist_torchscript.pt", "lightning_mnist.ckpt"])
def test_torchscript_and_lightning_files_convert_for_torch_load(no_frameworks, tmp_path, name):
    manifest = json.loads((CORPUS / "more" / "manifest.json").read_text())
    entry = next(entry for entry in manifest if entry["file"] == name)
    no_frameworks(gpupickle.convert, CORPUS / "more" / name, tmp_path / "new.pt")
    loaded = torch.load(tmp_path / "new.pt", weights_only=True)
    assert_recorded(entry, [f.array.numpy() for f in ArrayFinder(loaded).arrays.values()])


class Block(torch.nn.Module):
    def forward(self, x):
        return self.relu(self.conv(x))


class VDSR(torch.nn.Module):
    def forward(self, x):
        return x + self.output(self.residual_layer(self.relu(self.input(x))))


def vdsr_by_hand(weights, x):
    weights = {
        name.removeprefix("model.").removeprefix("module."): torch.tensor(w)
        for name, w in weights.items()
    }
    hidden = x
    for name in ["input", *(f"residual_layer.{number}.conv" for number in range(18))]:
        hidden = torch.conv2d(hidden, weights[f"{name}.weight"], padding=1).relu()
    return x + torch.conv2d(hidden, weights["output.weight"], padding=1)


@pytest.mark.parametrize("name", ["vdsr_thnn", "dataparallel_cuda_tensor_class"])
def test_a_model_from_2017_predicts_and_does_so_after_convert(name, tmp_path, monkeypatch):
    path, x = REAL_CORPUS / f"torch-whole_{name}.pth", torch.rand(1, 1, 8, 8)
    module = types.SimpleNamespace(Net=VDSR, Conv_ReLU_Block=Block)
    monkeypatch.setitem(sys.modules, "vdsr", module)
    gpupickle.convert(path, tmp_path / "new.pkl")
    gpupickle.convert(path, tmp_path / "new.pt")
    by_torch = torch.load(tmp_path / "new.pt", weights_only=False)
    for model in gpupickle.load(path), pickle.loads((tmp_path / "new.pkl").read_bytes()), by_torch:
        torch.testing.assert_close(model["model"](x), vdsr_by_hand(gpupickle.weights(path), x))


def test_every_stock_layer_in_the_old_models_runs():
    models = {
        name: gpupickle.load(REAL_CORPUS / f"torch-whole_{name}", missing="stub")
        for name in ("main_dncnn.pth", "moduledict_rnn_cuda5.pt")
    }
    assert models["main_dncnn.pth"]._modules["dncnn"](torch.rand(2, 1, 8, 8)).isfinite().all()
    rnns = [m for m in models["moduledict_rnn_cuda5.pt"].values() if isinstance(m, torch.nn.LSTM)]
    assert rnns
    for rnn in rnns:
        twin = torch.nn.LSTM(
            rnn.input_size,
            rnn.hidden_size,
            bidirectional=rnn.bidirectional,
            batch_first=rnn.batch_first,
        )
        twin.load_state_dict(rnn.state_dict())
        x = torch.rand(2, 3, rnn.input_size)
        assert rnn(x)[0].equal(twin(x)[0])


@pytest.mark.parametrize("name", ["pickle_blob", "legacy_blob_thnn"])
def test_old_skorch_nets_predict_and_train(name):
    net = gpupickle.load(REAL_CORPUS / f"torch-skorch_net_{name}.pkl")
    x = np.random.default_rng(0).normal(size=(40, 20)).astype("float32")
    before = net.predict_proba(x)
    assert np.allclose(before, net.module_.eval()(torch.tensor(x)).detach())
    net.partial_fit(x, np.arange(40) % 2, epochs=1)
    assert not np.allclose(net.predict_proba(x), before)


def test_a_kmeans_of_cuml_0_15_predicts():
    model = gpupickle.load(REAL_CORPUS / "cuml-kmeans_plain_attributes.pkl")
    assert model.predict(model.cluster_centers_.astype(float)).tolist() == [0, 1, 2, 3, 4]
