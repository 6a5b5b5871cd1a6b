"""Code stored by value."""

import pickle

import pytest

import gpupickle
from gpupickle.stored_code import load, writer
from tests.support.workers import script

PROGRAM = """
import sys, torch, gpupickle
OFFSET = torch.tensor([10.0]).cuda()

def helper(x):
    return x + OFFSET

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([2.0]).cuda())
    def forward(self, x):
        return helper(x * self.weight)

def scaler(factor):
    return lambda x: x * factor

gpupickle.dump({"nets": [Net()], "scale": scaler(3)}, sys.argv[1])
gpupickle.dump(Net(), sys.argv[1] + ".names", by_value=False)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "net.pkl"
    return path, script(PROGRAM, path, gpus=1).stderr


@pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads])
def test_classes_closures_and_their_globals_load_in_another_program(saved, loads):
    import torch

    loaded = loads(saved[0].read_bytes())
    assert loaded["nets"][0](torch.ones(1)).tolist() == [12]
    assert loaded["scale"](2) == 6


def test_only_code_without_source_is_warned_of(saved):
    assert saved[1] == ""
    with pytest.warns(gpupickle.GPUPickleWarning, match=r"<lambda> \(at obj\[1\]\), and 1 more"):
        gpupickle.dumps([lambda: 0, eval("lambda: 1"), eval("lambda: 2")])


def test_by_value_false_stores_only_the_name(saved):
    with pytest.raises(gpupickle.MissingCodeError, match=r"__main__\.Net"):
        gpupickle.load(f"{saved[0]}.names")


def test_a_live_or_renamed_class_is_used_instead(saved, monkeypatch):
    import torch

    class Edited(torch.nn.Module):
        def forward(self, x):
            return -x * self.weight

    renamed = gpupickle.load(saved[0], rename={"__main__.Net": Edited})["nets"][0]
    monkeypatch.setattr("__main__.Net", Edited, raising=False)
    for net in renamed, gpupickle.load(saved[0], code="live")["nets"][0]:
        assert isinstance(net, Edited)
        assert net(torch.ones(1)).tolist() == [-2]


def test_bytecode_of_another_python_is_never_run(monkeypatch):
    import torch

    here = load.PYTHON
    with monkeypatch.context() as patch, pytest.warns(gpupickle.GPUPickleWarning):
        patch.setattr(writer, "PYTHON", "CPython 3.8")
        data = gpupickle.dumps([eval("lambda: 1"), torch.ones(2)])
    for loads in gpupickle.loads, pickle.loads:
        with pytest.raises(gpupickle.MissingCodeError, match=f"CPython 3.8, which {here}"):
            loads(data)
    function, tensor = gpupickle.loads(data, missing="stub")
    assert issubclass(function, gpupickle.Missing) and tensor.tolist() == [1, 1]


def test_code_may_use_a_module_of_a_class_of_its_own():
    torch = pytest.importorskip("torch")
    cudnn = torch.backends.cudnn
    data = gpupickle.dumps(lambda: cudnn)
    assert gpupickle.loads(data)() is cudnn
