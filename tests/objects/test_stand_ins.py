"""Files whose code is not here."""

import collections
import io
import pathlib
import pickle
import sys
import types

import pytest

import gpupickle
from gpupickle import Missing
from tests.support.savers import torch_saved

SOURCE = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(2, 1)
        self.parts = Table(a=1), Row([2]), Slots(), Odd(3), helper
class Table(dict): pass
class Row(list): pass
class Slots:
    __slots__ = "x"
    def __init__(self): self.x = 4
    def __getstate__(self): return None, {"x": self.x}
class Odd:
    def __init__(self, n): self.n = n
    def __reduce__(self): return Odd, (0,), [self.n]
    def __setstate__(self, state): (self.n,) = state
def helper(): pass
"""


def install(patch, name="lost.nets"):
    module = types.ModuleType(name)
    exec(SOURCE, vars(module))
    patch.setitem(sys.modules, name.partition(".")[0], types.ModuleType("package"))
    patch.setitem(sys.modules, name, module)
    return module


@pytest.fixture(
    params=[gpupickle.dumps, pickle.dumps, lambda obj: pickle.dumps(obj, 0), torch_saved],
    ids=["ours", "pickle", "protocol 0", "torch"],
)
def data(request):
    import torch

    with pytest.MonkeyPatch.context() as patch:
        torch.manual_seed(0)
        return request.param(install(patch).Net())


def check(net):
    import torch

    torch.manual_seed(0)
    assert net.fc(torch.ones(2)).equal(torch.nn.Linear(2, 1)(torch.ones(2)))
    table, row, slots, odd, _ = net.parts
    assert (table, row, slots.x, odd.n) == ({"a": 1}, [2], 4, 3)


def test_one_error_lists_every_name_and_the_ways_out(data):
    with pytest.raises(gpupickle.MissingCodeError) as caught:
        gpupickle.loads(data)
    message = str(caught.value)
    assert all(f"lost.nets.{name}" in message for name in ("Net", "Table", "Row", "Odd", "helper"))
    assert "rename=" in message and 'missing="stub"' in message and "install" not in message


def test_rename_maps_prefixes_names_and_objects(data, monkeypatch):
    found = install(monkeypatch, "new.nets")
    rename = {"lost": "new", "lost.nets.helper": print, "lost.nets.Odd": "new.nets.Odd", "lo": "x"}
    net = gpupickle.loads(data, rename=rename)
    assert type(net) is found.Net and net.parts[-1] is print
    check(net)


def test_stand_ins_show_their_attributes_and_do_nothing(data):
    import torch

    net = gpupickle.loads(data, missing="stub")
    assert isinstance(net, Missing) and "lost.nets.Net(training=True" in repr(net)
    assert type(net._modules["fc"]) is torch.nn.Linear and net.parts[2].x == 4
    assert list(gpupickle.weights(net)) == ["fc.weight", "fc.bias"]
    with pytest.raises(gpupickle.MissingCodeError, match="only a stub"):
        net(1)


@pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads])
def test_stand_ins_are_saved_under_their_original_names(data, monkeypatch, loads):
    again = gpupickle.dumps(gpupickle.loads(data, missing="stub"))
    install(monkeypatch)
    check(loads(again))


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps, torch_saved])
def test_without_torch_its_tensors_are_numpy(one_gpu, no_frameworks, dumps):
    from tests import models

    def load(data):
        with pytest.raises(gpupickle.MissingCodeError, match="torch"):
            gpupickle.loads(data)
        weight = gpupickle.loads(data, missing="stub")._modules["embed"]._parameters["weight"]
        return type(weight).__name__, weight.tolist()

    data = one_gpu(lambda: dumps(models.Tied().cuda()))
    assert no_frameworks(load, data) == ("ndarray", models.Tied().embed.weight.tolist())


@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
def test_another_systems_path_is_a_pure_one(module):
    data = b"c%s\nWindowsPath\n(VC:/models\nVa.pkl\ntR." % module
    assert gpupickle.loads(data) == pathlib.PureWindowsPath("C:/models/a.pkl")


class Fragile:
    def __setstate__(self, state):
        raise KeyError("width")


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_a_failure_names_the_place_and_the_cause(dumps):
    part = Fragile()
    part.size = 1
    obj = collections.OrderedDict(epoch=1, model=types.SimpleNamespace(a=1, encoder=part))
    with pytest.raises(gpupickle.LoadError, match=r"Fragile failed at model\.encoder: KeyError"):
        gpupickle.loads(dumps(obj))


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_with_stubs_an_object_that_its_class_rejects_keeps_its_arrays(dumps):
    import torch

    part = Fragile()
    part.weight = torch.ones(2)
    with pytest.warns(gpupickle.GPUPickleWarning, match="stub.*Fragile failed"):
        first, again = gpupickle.loads(dumps([part, part]), missing="stub")
    assert first is again and isinstance(first, Missing) and first.weight.tolist() == [1, 1]


def test_stylegans_modules_give_their_weights_and_their_source_never_runs(monkeypatch):
    from tests import models

    def rebuild(meta):
        exec(meta["module_src"])

    rebuild.__module__, rebuild.__qualname__ = (
        "torch_utils.persistence",
        "_reconstruct_persistent_obj",
    )

    class Persistent(models.MLP):
        def __reduce__(self):
            return rebuild, ({"module_src": "raise SystemExit", "state": vars(self)},)

    with monkeypatch.context() as patch:
        for name in "torch_utils", rebuild.__module__:
            patch.setitem(
                sys.modules, name, types.SimpleNamespace(_reconstruct_persistent_obj=rebuild)
            )
        data = pickle.dumps({"G": Persistent()})
    expected = {f"G.{name}": value.tolist() for name, value in models.MLP().state_dict().items()}
    for source in io.BytesIO(data), gpupickle.loads(data, missing="stub"):
        assert {name: w.tolist() for name, w in gpupickle.weights(source).items()} == expected
