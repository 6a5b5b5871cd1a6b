"""What a release has stored opens in every later one. A missing file here is a failure."""

import gzip
import pickle
import sys

import joblib
import numpy as np
import pytest
import torch

import gpupickle
from gpupickle.format import framing
from gpupickle.mixin import state
from tests import models, nets
from tests.estimators import Ridge, X, Y
from tests.support.workers import ROOT, fresh

GOLDEN = ROOT / "tests" / "data" / "golden"
GRID = np.arange(12.0).reshape(3, 4)
FORMATS = pytest.mark.parametrize("version", range(1, framing.VERSION + 1))
STATES = pytest.mark.parametrize("version", range(1, state.SHARING_VERSION + 1))


def assert_close(found, expected):
    """Another processor may round the training that made a file differently."""
    np.testing.assert_allclose(found, expected, atol=1e-4)


@FORMATS
@pytest.mark.parametrize("way", ["load", "mmap", "safe", "gzip", "bare"])
def test_a_dump_file(version, way):
    path = GOLDEN / f"format{version}.pkl"
    loaded = {
        "load": lambda: gpupickle.load(path),
        "mmap": lambda: gpupickle.load(path, mmap=True),
        "safe": lambda: gpupickle.load(
            path, safe=True, trusted=[models.MLP, models.Tied, models.PortableTied]
        ),
        "gzip": lambda: gpupickle.load(f"{path}.gz"),
        "bare": lambda: pickle.loads(gzip.decompress((GOLDEN / f"{path.name}.gz").read_bytes())),
    }[way]()
    grid = GRID.tolist()
    assert [value.tolist() for value in loaded["numpy"]] == [grid, [9, 5, 1], 1.5, [None], grid]
    base, row, transposed, half, sparse = loaded["torch"]
    assert (
        base.tolist() == transposed.T.tolist() == half.tolist() == loaded["cupy"].tolist() == grid
    )
    row.zero_()
    assert not base[1].any() and sparse.to_dense().equal(torch.eye(2))
    assert loaded["jax"].tolist() == [0, 1, 2] and loaded["generator"].initial_seed() == 7
    assert_close(
        loaded["parallel"](models.FEATURES).tolist(), models.MLP()(models.FEATURES).tolist()
    )
    assert_close(models.outputs(*loaded["training"]), models.outputs(*models.trained()))
    assert_close(models.outputs(loaded["net"]), models.outputs(models.Tied()))
    assert gpupickle.verify(path) == ["xxh3"]
    assert way not in ("gzip", "bare") or loaded["pieces"].sum() == 5 << 20


@FORMATS
def test_a_dump_file_remembers_its_devices(version, two_gpus):
    devices = two_gpus(
        lambda: models.devices(gpupickle.load(GOLDEN / f"format{version}.pkl")["net"])
    )
    assert devices == {"embed": "cuda:0", "body": "cuda:1"}


@FORMATS
def test_stored_code(version):
    path = GOLDEN / f"format{version}-code.pkl"
    if gpupickle.inspect(path)["writer"]["python"].startswith("{}.{}.".format(*sys.version_info)):
        assert gpupickle.load(path)(1) == 2
    else:
        with pytest.raises(gpupickle.MissingCodeError, match="bytecode"):
            gpupickle.load(path)


@STATES
def test_the_mixins_state(version):
    model = pickle.loads((GOLDEN / f"mixin{version}.pkl").read_bytes())
    assert_close(models.outputs(model, model.optimizer), models.outputs(*models.trained()))
    pipeline, ridge = joblib.load(GOLDEN / f"mixin{version}.joblib")
    assert_close(nets.predictions(pipeline)[:2], nets.predictions(nets.fitted_pipeline())[:2])
    assert_close(ridge.decision_function(X), Ridge().fit(X, Y).decision_function(X))


def test_nets_that_share_a_part_and_one_that_is_made_with_its_arrays():
    assert b"unpack_values" in (GOLDEN / "mixin2-sharing.pkl").read_bytes()
    first, second, pair = read("mixin2-sharing.pkl", pickle.loads)
    assert first.body is second.body
    assert_close(models.outputs(second), models.outputs(models.Tied()))
    assert pair.weight.tolist() == GRID.tolist()
    assert pair.device == "cpu"


def test_a_dump_file_with_an_example_and_a_read_only_array(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # where the check's process finds the class
    net = gpupickle.load(GOLDEN / "format1-example.pkl")
    net.grid[1] = 7
    assert net.row.tolist() == [7] * 4
    assert not net.row.flags.writeable
    report = gpupickle.check(GOLDEN / "format1-example.pkl")
    assert report["verdict"] == "it loads, and gives the recorded answers"


def test_what_portable_saved(two_gpus):
    def devices(loads):
        array, tensor, device = read("portable.pkl", loads)
        assert array.tolist() == tensor.tolist() == GRID.tolist()
        return type(array).__module__, str(tensor.device), str(device)

    assert devices(pickle.loads) == ("numpy", "cpu", "cpu")
    assert two_gpus(devices, gpupickle.loads) == ("cupy", "cuda:0", "cuda:1")


def read(name, loads):
    return loads((GOLDEN / name).read_bytes())


EITHER_LOADER = pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads])


@EITHER_LOADER
@pytest.mark.parametrize("name", ["names-in-code.pkl", "names-in-code.cloudpickle"])
def test_a_class_stored_by_value_still_reaches_our_functions(name, loads, tmp_path):
    net = read(name, loads)
    assert net.summary() == 3
    with pytest.warns(gpupickle.GPUPickleWarning, match="stored in the file"):
        assert net.through_a_file(tmp_path / "net.pkl")["parameters"].tolist() == [0, 1, 2]
    assert len(net.public_names()) == 26
    for public, value in net.public_names():
        assert value is getattr(gpupickle, public)


@EITHER_LOADER
def test_public_names_that_were_saved_as_values(loads):
    values = read("names-in-graph.pkl", loads)
    assert len(values) == 25
    assert values == {name: getattr(gpupickle, name) for name in values}


def test_what_rays_pickler_wrote_to_disk():
    packed, function = fresh(read, "names-in-transport.pkl", pickle.loads)
    assert packed["w"].tolist() == [0, 1, 2]
    assert function is len


@EITHER_LOADER
def test_a_torch_file_that_was_saved_again_without_torch(loads):
    assert read("names-without-torch.pkl", loads)["w"].tolist() == [0, 1, 2]
