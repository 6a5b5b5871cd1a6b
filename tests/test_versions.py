"""The versions that a file records, and what a failed load says of them."""

import io
import sys
from importlib import metadata

import pytest
import scipy.special
from sklearn.metrics import accuracy_score

import gpupickle
from tests.estimators import Ridge
from tests.support.packages import install


def recorded(obj):
    rows = gpupickle.inspect(io.BytesIO(gpupickle.dumps(obj)))["distributions"]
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
    assert recorded(obj) == {each: metadata.version(each) for each in ("numpy", name)}


def test_what_stored_code_imports_has_its_version():
    def score(x):
        import sklearn

        return sklearn, scipy.special.expit(x)

    with pytest.warns(gpupickle.GPUPickleWarning, match="was stored in the file"):
        assert recorded(score).keys() >= {"scikit-learn", "scipy"}


def saved_square(folder, source="class Square: pass", **options):
    install(folder, "shapes", source, **options)
    data = gpupickle.dumps(__import__("shapes").Square())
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
        gpupickle.loads(data)
    assert caught.value.__cause__.name == "cupy"
