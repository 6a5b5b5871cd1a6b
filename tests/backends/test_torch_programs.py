"""The weights in TorchScript and `torch.export` archives."""

import io
import zipfile

import pytest
import torch
from torch import nn

import gpupickle
from tests.support.checkpoints import X, damage, listed, net
from tests.support.savers import torch_saved

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

SAVERS = {
    "scripted": lambda model, x, path: torch.jit.script(model).save(path),
    "exported": lambda model, x, path: torch.export.save(torch.export.export(model, (x,)), path),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_gpu_program_gives_its_weights_without_torch(one_gpu, no_frameworks, tmp_path, save):
    path = tmp_path / "model.pt2"
    one_gpu(lambda: save(net().cuda(), X.cuda(), str(path)))
    assert listed(no_frameworks(gpupickle.weights, path)) == listed(net().state_dict())
    assert no_frameworks(gpupickle.inspect, path)["devices"] == {"cuda:0": 232}
    no_frameworks(gpupickle.convert, path, tmp_path / "weights.pt")
    (model := net(1)).load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    assert model(X).equal(net()(X))
    damage(path, net()[2].weight.detach())
    with pytest.raises(gpupickle.DamagedFileError, match=r"'2.weight'"):
        gpupickle.verify(path)


class Irregular(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.body = net(seed)
        self.body[2].weight = self.body[0].weight
        self.view = nn.Parameter(torch.randn(4, 5)[:, 1:3].t())
        self.register_buffer("scale", torch.full((4,), 2.0), persistent=False)
        self.shift = torch.ones(4)

    def forward(self, x):
        return self.body(x) * self.scale + self.shift + self.view


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_ties_views_and_constants_do_not_stop_set_weights(tmp_path, save):
    save(Irregular(), X, path := str(tmp_path / "model.pt2"))
    assert gpupickle.set_weights(model := Irregular(1), path) == []
    assert model(X).equal(Irregular()(X))


def test_a_scripted_recurrent_layer_has_each_weight_once():
    data = torch.jit.script(model := nn.LSTM(2, 2)).save_to_buffer()
    assert listed(gpupickle.weights(io.BytesIO(data))) == listed(model.state_dict())


def test_a_frozen_model_gives_the_constants_in_its_code():
    data = torch.jit.freeze(torch.jit.script(net()[:1].eval())).save_to_buffer()
    found = listed(gpupickle.weights(io.BytesIO(data)))
    assert list(found) == ["CONSTANTS.c0", "CONSTANTS.c1"]
    assert net()[0].weight.tolist() in found.values()


@pytest.mark.parametrize(
    ("marker", "weights"),
    [
        ("serialized_exported_program.json", "serialized_state_dict.pt"),
        ("m/archive_format", "m/data/weights/model.pt"),
    ],
)
def test_the_layouts_of_older_exports_are_read(marker, weights):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(marker, "pt2")
        archive.writestr(weights, torch_saved(net().state_dict(keep_vars=True)))
    assert listed(gpupickle.weights(io.BytesIO(file.getvalue()))) == listed(net().state_dict())


def test_a_scripted_part_has_its_state_dict_keys_in_a_file_of_ours():
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(net()))
    stored = gpupickle.weights(io.BytesIO(gpupickle.dumps(model)))
    assert listed(stored) == listed(model.state_dict())


def test_load_refuses_an_exported_program_and_says_what_opens_it(tmp_path):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    torch.export.save(program, path := tmp_path / "model.pt2")
    with pytest.raises(gpupickle.LoadError, match=r"torch\.export\.load"):
        gpupickle.load(path)
