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
from tests.sklearn_sweep import sweep
from tests.support.workers import ROOT, fresh

GOLDEN = ROOT / "tests" / "data" / "golden"
GRID = np.arange(12.0).reshape(3, 4)
# The files stay as they are while the libraries move on, and here their answers are compared.
pytestmark = pytest.mark.filterwarnings("ignore:it was saved with .* is unproven")
RELEASES = "0.1.0", "0.2.0", "0.3.0"
EACH_RELEASE = pytest.mark.parametrize("release", RELEASES)


def each_file(kind, latest):
    """The files of each version of a stored format, and of each release."""
    stems = [f"{kind}{version}" for version in range(1, latest + 1)]
    return pytest.mark.parametrize("stem", stems + [f"{release}/{kind}" for release in RELEASES])


FORMATS = each_file("format", framing.VERSION)
STATES = each_file("mixin", state.SHARING_VERSION)


def assert_close(found, expected):
    """Another processor may round the training that made a file differently."""
    np.testing.assert_allclose(found, expected, atol=1e-4)


@FORMATS
@pytest.mark.parametrize("way", ["load", "mmap", "safe", "gzip", "bare"])
def test_a_dump_file(stem, way):
    path = GOLDEN / f"{stem}.pkl"
    loaded = {
        "load": lambda: gpupickle.load(path),
        "mmap": lambda: gpupickle.load(path, mmap=True),
        "safe": lambda: gpupickle.load(
            path, safe=True, trusted=[models.MLP, models.Tied, models.PortableTied]
        ),
        "gzip": lambda: gpupickle.load(f"{path}.gz"),
        "bare": lambda: pickle.loads(gzip.decompress((GOLDEN / f"{stem}.pkl.gz").read_bytes())),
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
def test_a_dump_file_remembers_its_devices(stem, two_gpus):
    devices = two_gpus(lambda: models.devices(gpupickle.load(GOLDEN / f"{stem}.pkl")["net"]))
    assert devices == {"embed": "cuda:0", "body": "cuda:1"}


@FORMATS
def test_stored_code(stem):
    path = GOLDEN / f"{stem}-code.pkl"
    if gpupickle.inspect(path)["writer"]["python"].startswith("{}.{}.".format(*sys.version_info)):
        assert gpupickle.load(path)(1) == 2
    else:
        with pytest.raises(gpupickle.MissingCodeError, match="bytecode"):
            gpupickle.load(path)


@STATES
def test_the_mixins_state(stem):
    model = pickle.loads((GOLDEN / f"{stem}.pkl").read_bytes())
    assert_close(models.outputs(model, model.optimizer), models.outputs(*models.trained()))
    pipeline, ridge = joblib.load(GOLDEN / f"{stem}.joblib")
    assert_close(nets.predictions(pipeline)[:2], nets.predictions(nets.fitted_pipeline())[:2])
    assert_close(ridge.decision_function(X), Ridge().fit(X, Y).decision_function(X))


def unpickled(path):
    return pickle.loads(path.read_bytes())


OWN_LOADERS = {
    "pickle": unpickled,
    "joblib": joblib.load,
    "torch": lambda path: torch.load(path, weights_only=False),
    "dump": unpickled,
}


def assert_trained(*loaded):
    for net in loaded:
        assert_close(models.outputs(net), models.outputs(models.trained()[0]))


@EACH_RELEASE
@pytest.mark.parametrize("saver", OWN_LOADERS)
@pytest.mark.parametrize("loader", ["load", "its own"])
def test_nets_predict_and_keep_the_ties_that_were_stored(release, saver, loader):
    load = gpupickle.load if loader == "load" else OWN_LOADERS[saver]
    ties = load(GOLDEN / release / f"ties.{saver}")
    alone, owner, owned = ties["owner of one"], ties["owner"], ties["owned"]
    (outer, inner), (whole, part) = ties["inner"], ties["views"]
    assert_trained(*alone.nets, *owner.nets, *owned.owner.nets, outer, outer.inner, inner, part)
    assert whole.rows.tolist() == GRID.tolist() and part.rows.tolist() == GRID[1:].tolist()
    assert alone.nets[0].owner is alone
    assert owned.owner.nets[1] is owned and owned.owner.nets[0].body is owned.body
    if release != "0.1.0" or saver == "dump":  # in that release, a net's state stood alone
        assert all(net.owner is owner and net.body is owner.nets[0].body for net in owner.nets)
        assert outer.inner is inner


@EACH_RELEASE
@pytest.mark.parametrize("saver", OWN_LOADERS)
def test_a_state_that_getstate_gave(release, saver):
    net = models.PortableTied()
    net.__setstate__(OWN_LOADERS[saver](GOLDEN / release / f"ties.{saver}")["state"])
    assert_trained(net)


@EACH_RELEASE
def test_nets_return_to_their_gpus(release, two_gpus):
    def devices():
        owner = unpickled(GOLDEN / release / "ties.pickle")["owner"]
        return [models.devices(net) for net in owner.nets]

    assert two_gpus(devices) == [{"embed": "cuda:0", "body": "cuda:1"}] * 2


@EACH_RELEASE
def test_the_weights_of_nets_are_read_without_code(release, no_frameworks):
    found = no_frameworks(gpupickle.weights, GOLDEN / release / "ties.pickle")
    for name, expected in models.trained()[0].named_parameters():
        assert_close(found[f"owner.nets.0.{name}"], expected.detach())


@EACH_RELEASE
def test_nets_beside_arrays_that_were_left_to_pickle(release):
    beside = gpupickle.load(GOLDEN / release / "beside.pickle")
    (net, optimizer), owner = beside["optimizer"], beside["owner"]
    assert_trained(net, *owner.nets)
    assert_close(optimizer.param_groups[0]["params"][0].detach(), net.embed.weight.detach())
    grids = owner.grid, owner.nets[0].owner.grid, beside["items"]["grid"], beside["arguments"][0]
    assert [grid.tolist() for grid in grids] == [GRID.tolist()] * 4


@EACH_RELEASE
@pytest.mark.parametrize("name", ["code.dump", "code.cloudpickle", "code-in-net.pickle"])
@pytest.mark.parametrize("load", [gpupickle.load, unpickled])
def test_a_net_whose_class_was_stored_predicts(release, name, load):
    if release in ("0.1.0", "0.2.0") and sys.version_info[:2] != (3, 11):
        pytest.skip("the code is Python 3.11's bytecode")
    net = load(GOLDEN / release / name)
    found = getattr(net, "part", net)(models.FEATURES)
    expected = (models.MLP()(models.FEATURES) * 2 + torch.tensor([1, 2])) ** 3
    assert_close(found.detach(), expected.detach())


def test_the_mixins_third_state_joins_a_net_to_what_is_beside_it():
    assert state.JOINING_VERSION == 3 and b"theirs" in read("0.3.0/beside.pickle", bytes)
    beside = gpupickle.load(GOLDEN / "0.3.0" / "beside.pickle")
    (net, optimizer), owner = beside["optimizer"], beside["owner"]
    assert optimizer.param_groups[0]["params"][0] is net.embed.weight
    assert owner.nets[0].owner is owner
    whole, part = unpickled(GOLDEN / "0.3.0" / "ties.pickle")["views"]
    part.rows.zero_()
    assert whole.rows.tolist() == [[0, 1, 2, 3], [0] * 4, [0] * 4]


@pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads])
def test_upgraded_estimators_that_were_saved_again(loads):
    release, saved, scores = gpupickle.load(GOLDEN / "0.3.0" / "upgraded.pkl.xz")
    for case, data in saved.items():
        assert b"gpupickle.stored" in data
        answers = sweep.stored()[release][case][1]
        assert sweep.judge(release, case, data, answers, loads)[0] == "right"
    x = np.eye(scores.estimator.n_features_in_)
    assert_close(
        scores.decision_function(x), scores.estimator.coef_.T + scores.estimator.intercept_
    )


def test_a_twin_of_cumls_that_was_saved_again():
    twin, x, chances = gpupickle.load(GOLDEN / "0.3.0" / "twin.pkl")
    assert_close(twin.predict_proba(x), chances)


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
