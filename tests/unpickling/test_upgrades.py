"""A table of upgrades serves every route. The library is a small one, written for these tests."""

import importlib
import io
import pickle
import sys

import joblib
import pytest

import gpupickle
from gpupickle import registry
from gpupickle.registry import Backend, Upgrade, Upgrades
from gpupickle.unpickling.loop import OpcodeLoop
from gpupickle.unpickling.upgrades import CannotUpgrade, is_proven
from tests.support.packages import install
from tests.support.savers import torch_saved

LIBRARY = """
import gpupickle
__version__ = "1.0"
class Ruler:
    def __init__(self, **attributes):
        vars(self).update(attributes)
class FoldingRuler(Ruler): pass
class Net(gpupickle.PortableNet, Ruler): pass
"""


def to_centimetres(_, state):
    if "cubits" in state:
        raise CannotUpgrade("cubits are gone")
    return {"cm": state["metres"] * 100} if "metres" in state else state


ROWS = [
    Upgrade("Ruler", "2.0", to_centimetres, undo=lambda _, state: {"metres": state["cm"] / 100}),
    Upgrade("rulers.Ruler", "2.2", lambda _, s: {"mm": s["cm"] * 10} if "cm" in s else s),
]


@pytest.fixture
def rulers(tmp_path, monkeypatch):
    install(tmp_path, "rulers", LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    backend = Backend(upgrades=Upgrades(ROWS, proven=("1.0", "2.2")))
    monkeypatch.setitem(registry.BACKENDS._builtin, "rulers", backend)
    yield importlib.import_module("rulers")
    del sys.modules["rulers"]


def joblib_saved(obj):
    joblib.dump(obj, file := io.BytesIO())
    return file.getvalue()


def portably(data, _):
    with gpupickle.portable():
        return joblib.load(io.BytesIO(data))


def converted(suffix):
    def load(data, folder):
        gpupickle.convert(io.BytesIO(data), folder / f"new{suffix}")
        return gpupickle.load(folder / f"new{suffix}")

    return load


LOADERS = {
    "load": lambda data, _: gpupickle.loads(data),
    "safe": lambda data, _: gpupickle.loads(
        data, safe=True, trusted=["rulers.FoldingRuler", "rulers.Net"]
    ),
    "portable": portably,
    "pkl": converted(".pkl"),
    "pt": converted(".pt"),
}


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps, joblib_saved, torch_saved])
def test_every_route_upgrades(rulers, tmp_path, dumps, load):
    data = dumps([rulers.FoldingRuler(metres=2), rulers.Net(metres=3)])
    rulers.__version__ = "2.2.1"
    assert list(map(vars, LOADERS[load](data, tmp_path))) == [{"mm": 2000}, {"mm": 3000}]


def test_a_net_upgrades_its_own_share_under_plain_pickle(rulers):
    data = pickle.dumps(rulers.Net(inner=rulers.Ruler(metres=2, beyond_pickle=lambda: 0)))
    rulers.__version__ = "2.0"
    assert vars(pickle.loads(data).inner) == {"cm": 200}


@pytest.mark.parametrize("written, here", [("1.0", "1.0"), ("1.0", "1.9"), ("2.2.0", "2.3")])
def test_a_file_that_no_row_is_for_stays_on_the_c_unpickler(rulers, monkeypatch, written, here):
    rulers.__version__ = written
    data = gpupickle.dumps(rulers.Ruler(metres=2))
    rulers.__version__ = here
    monkeypatch.delattr(OpcodeLoop, "load")
    assert vars(gpupickle.loads(data)) == {"metres": 2}


def test_a_newer_file_is_changed_back(rulers):
    rulers.__version__ = "2.1"
    data = gpupickle.dumps(rulers.Ruler(cm=200))
    rulers.__version__ = "1.5"
    assert vars(gpupickle.loads(data)) == {"metres": 2}


def test_a_refusal_gives_the_reason_the_versions_and_the_remedy(rulers):
    data = gpupickle.dumps(rulers.Ruler(cubits=2))
    rulers.__version__ = "2.0"
    words = "Ruler, saved with rulers 1.0, cannot work with rulers 2.0: cubits are gone"
    with pytest.raises(gpupickle.LoadError, match=f"{words}.\n.*gpupickle env FILE DIR"):
        gpupickle.loads(data)
    with pytest.warns(gpupickle.GPUPickleWarning, match=words):
        stub = gpupickle.loads(data, missing="stub")
    assert isinstance(stub, gpupickle.Missing) and stub.cubits == 2


def test_only_the_releases_that_a_table_knows_are_proven(rulers):
    assert is_proven("rulers", "1.0", "2.2.9+cpu")
    for written, here in ("0.9", "2.0"), ("1.0", "2.10"), ("2.1", "1.0"), ("what", "2.0"):
        assert not is_proven("rulers", written, here)
    assert not is_proven("unheard_of", "1.0", "1.1")
