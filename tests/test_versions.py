"""The versions that a file records, and what a failed load says of them."""

import io
import json
import pickle
import sys
from importlib import metadata

import numpy as np
import pytest
import scipy.special
import sklearn.base
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import StandardScaler

import gpupickle
from tests.estimators import Ridge
from tests.support.packages import install
from tests.support.workers import ROOT


def recorded(obj, **options):
    rows = gpupickle.inspect(io.BytesIO(gpupickle.dumps(obj, **options)))["distributions"]
    return {row["name"]: row["version"] for row in rows}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    sys.modules.pop("shapes", None)


@pytest.mark.parametrize(
    ("obj", "name"),
    [
        (Ridge(), "scikit-learn"),
        (accuracy_score, "scikit-learn"),
        (scipy.special.expit, "scipy"),
        (scipy.special, "scipy"),
    ],
    ids=["base class", "function", "ufunc", "module"],
)
def test_whatever_a_file_names_has_its_version(obj, name):
    expected = {each: metadata.version(each) for each in ("numpy", name)}
    assert recorded(obj, by_value=False) == expected


def test_what_stored_code_imports_has_its_version():
    def score(x):
        import sklearn

        return sklearn, scipy.special.expit(x)

    assert recorded(score).keys() >= {"scikit-learn", "scipy"}


def saved_square(folder, source="class Square: pass", **options):
    install(folder, "shapes", source, **options)
    data = gpupickle.dumps(__import__("shapes").Square(), by_value=False)
    del sys.modules["shapes"]
    return data


def test_a_failed_load_names_the_versions_that_differ(folder):
    data = saved_square(folder, name="nice-shapes", version="1.0")
    install(folder, "shapes", "class Box: pass", "nice-shapes", "2.0")
    with pytest.raises(
        gpupickle.MissingCodeError, match=r"versions: nice-shapes 1.0 \(here 2.0\)\.$"
    ):
        gpupickle.loads(data)
    (folder / "shapes.py").unlink()
    del sys.modules["shapes"]
    with pytest.raises(gpupickle.MissingCodeError, match=r"nice-shapes 1.0 \(not installed here"):
        gpupickle.loads(data)


def test_a_local_module_is_compared_by_the_version_that_it_states(folder):
    data = saved_square(folder, "__version__ = '1'\nclass Square: pass")
    install(folder, "shapes", "__version__ = '2'\nclass Square:\n def __new__(cls, side): pass")
    with pytest.raises(gpupickle.LoadError, match=r"shapes 1 \(here 2\)"):
        gpupickle.loads(data)


def test_equal_versions_are_not_mentioned(folder):
    data = saved_square(folder, name="nice-shapes", version="1.0+cu121")
    install(folder, "shapes", "", "nice-shapes", "1.0+cpu")
    with pytest.raises(gpupickle.MissingCodeError) as caught:
        gpupickle.loads(data)
    assert "versions" not in str(caught.value)


def test_a_module_that_fails_on_cupy_names_it_and_keeps_the_cause(folder, monkeypatch):
    data = saved_square(folder)
    install(folder, "shapes", "import cupy")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(
        gpupickle.MissingCodeError, match=r"(?s)imports cupy.*CuPy is not"
    ) as caught:
        gpupickle.loads(data, redirect=False)
    assert caught.value.__cause__.name == "cupy"


def test_a_failed_load_names_the_command_that_mends_it(folder):
    data = saved_square(folder, name="nice-shapes", version="1.0")
    install(folder, "shapes", "", "nice-shapes", "2.0")
    with pytest.raises(gpupickle.MissingCodeError, match="gpupickle env FILE DIR"):
        gpupickle.loads(data)
    with pytest.raises(gpupickle.MissingCodeError, match="gpupickle env FILE DIR"):
        gpupickle.load(ROOT / "tests" / "data" / "bytecode" / "cloudpickle-3.9.pkl")


def test_an_editable_project_is_no_distribution_to_install(folder):
    install(folder, "shapes", "class Square: pass", "nice-shapes")
    info = folder / "nice_shapes.dist-info"
    (info / "RECORD").write_text("nice_shapes.pth,,\n")
    origin = {"url": folder.as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    assert recorded(__import__("shapes").Square()).keys() == {"numpy"}


SHAPES = """
def area(side): return {}

class Square:
    def predict(self, side): return area(side)
"""
UNPROVEN = r"saved with nice-shapes 1.0 \(here 1.1\)(?s:.*)gpupickle env FILE DIR"


def moved_on(folder, version, area="side**2", make=lambda shapes: shapes.Square(), **options):
    """Save a model under version 1.0 of its library, and then install another."""
    install(folder, "shapes", SHAPES.format("side**2"), "nice-shapes", "1.0")
    data = options.pop("dumps", gpupickle.dumps)(make(__import__("shapes")), **options)
    del sys.modules["shapes"]
    install(folder, "shapes", SHAPES.format(area), "nice-shapes", version)
    return data


def unproven(data):
    return gpupickle.inspect(io.BytesIO(data))["unproven"]


def test_another_minor_version_warns_once_and_inspect_agrees(folder):
    data = moved_on(folder, "1.1", make=lambda shapes: [shapes.Square(), shapes.Square()])
    assert unproven(data) == [{"name": "nice-shapes", "writer": "1.0", "here": "1.1"}]
    assert "nice-shapes 1.0 (here 1.1)" in gpupickle.inspect(io.BytesIO(data))["verdict"]
    with pytest.warns(gpupickle.GPUPickleWarning, match=UNPROVEN) as caught:
        assert gpupickle.loads(data)[0].predict(3) == 9
    assert len(caught) == 1


def test_a_patch_release_is_no_cause(folder):
    data = moved_on(folder, "1.0.7", "side**3", example=3)
    assert unproven(data) == []
    assert gpupickle.loads(data).predict(3) == 27


def test_the_example_clears_another_version_or_refuses_it(folder):
    assert gpupickle.loads(moved_on(folder, "1.1", example=3)).predict(4) == 16
    with pytest.raises(gpupickle.LoadError, match=UNPROVEN):
        gpupickle.loads(moved_on(folder, "1.1", "side**3", example=3))


class Holder(gpupickle.PortableNet):
    def __init__(self, part):
        self.part = part

    def predict(self, side):
        return self.part(side)


def test_a_library_that_lends_only_a_function_is_replayed_but_not_warned_of(folder):
    make = lambda shapes: Holder(shapes.area)  # noqa: E731
    data = moved_on(folder, "1.1", make=make, by_value=False)
    assert (unproven(data), gpupickle.loads(data).predict(3)) == ([], 9)
    with pytest.raises(gpupickle.LoadError, match=UNPROVEN):
        gpupickle.loads(moved_on(folder, "1.1", "0", make, example=3, by_value=False))


def test_the_mixins_state_has_its_versions_too():
    data = pickle.dumps(Holder(np.ones(2)))
    assert gpupickle.inspect(io.BytesIO(data))["writer"]["numpy"] == np.__version__


def saved_with(monkeypatch, library, version, obj):
    with monkeypatch.context() as patch:
        patch.setattr(library, "__version__", version)
        return gpupickle.dumps(obj)


def test_only_an_older_torch_is_a_cause_and_not_for_tensors(monkeypatch):
    import torch

    net = torch.nn.Linear(2, 2)
    for data in (
        saved_with(monkeypatch, torch, "2.0.0", net),
        saved_with(monkeypatch, torch, "99.0.0", [net.weight, net.state_dict()]),
        saved_with(monkeypatch, np, "1.0.0", np.random.RandomState(0)),
    ):
        assert unproven(data) == []
        gpupickle.loads(data)
    with pytest.warns(gpupickle.GPUPickleWarning, match="saved with torch 99.0.0"):
        gpupickle.loads(saved_with(monkeypatch, torch, "99.0.0", net))


def test_the_example_has_the_very_classes_that_were_stored_with_the_model(folder):
    source = """
    class Side(int): pass

    class Model:
        def predict(self, side): return self.square.predict(side) * isinstance(side, Side)
    """
    install(folder, "mine", source)
    mine = __import__("mine")

    def make(shapes):
        (model := mine.Model()).square = shapes.Square()
        return model

    data = moved_on(folder, "1.1", make=make, example=mine.Side(3))
    (folder / "mine.py").unlink()
    del sys.modules["mine"]
    assert gpupickle.loads(data).square.predict(4) == 16


def scaler_of(monkeypatch, version):
    """Another tool's file, whose only word on versions is in scikit-learn's own state."""
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", version)
        return pickle.dumps(StandardScaler().fit([[0.0], [2.0]]))


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_a_release_that_the_table_does_not_know_is_unproven(monkeypatch):
    assert unproven(scaler_of(monkeypatch, "1.5.0")) == []
    assert unproven(data := scaler_of(monkeypatch, "9.0.0"))[0]["writer"] == "9.0.0"
    with pytest.warns(gpupickle.GPUPickleWarning, match="saved with scikit-learn 9.0.0"):
        assert gpupickle.loads(data).transform([[3.0]]).tolist() == [[2]]


def test_convert_records_only_the_versions_that_its_source_did(monkeypatch, tmp_path):
    gpupickle.convert(io.BytesIO(scaler_of(monkeypatch, "1.2.2")), tmp_path / "new.pkl")
    writer = gpupickle.inspect(tmp_path / "new.pkl")["writer"]
    assert writer == {"gpupickle": gpupickle.__version__, "sklearn": "1.2.2"}
