import pickle

import chainer
import chainer.functions as F
import cloudpickle
import joblib
import numpy as np
import pytest

import gpupickle
from tests.chainer import nets
from tests.support.savers import by_bytes
from tests.support.workers import ROOT

DATA = ROOT / "tests" / "data"
SPREAD = ["@cupy:0", "@cupy:0", "@cupy:1", "@cupy:1"]


CASES = {
    "pickle 2": (nets.Portable, *by_bytes(lambda obj: pickle.dumps(obj, 2))),
    "pickle 5": (nets.Portable, *by_bytes(lambda obj: pickle.dumps(obj, 5))),
    "cloudpickle": (nets.Portable, *by_bytes(cloudpickle.dumps)),
    "joblib compressed": (nets.Portable, lambda obj, path: joblib.dump(obj, path, 3), joblib.load),
    "joblib mmap": (nets.Portable, joblib.dump, lambda path: joblib.load(path, "r")),
    "dump": (nets.Portable, gpupickle.dump, gpupickle.load),
    "dump, no mixin": (nets.Plain, gpupickle.dump, gpupickle.load),
    "rescue": (nets.Plain, *by_bytes(pickle.dumps, gpupickle.loads)),
}


@pytest.mark.parametrize("case", CASES)
def test_links_return_to_their_own_gpus_or_to_the_cpu(two_gpus, no_gpu, tmp_path, case):
    cls, save, load = CASES[case]

    def use():
        model = load(tmp_path / "net")
        return nets.places(model), nets.future(model)

    two_gpus(lambda: save(nets.on_two_gpus(cls), tmp_path / "net"))
    expected = nets.future(nets.trained())
    assert no_gpu(use) == (["@numpy"] * 4, expected)
    assert two_gpus(use) == (SPREAD, expected)


@pytest.mark.parametrize("save", [gpupickle.dump, CASES["rescue"][1]])
def test_after_convert_bare_pickle_opens_it(two_gpus, tmp_path, save):
    two_gpus(lambda: save(nets.on_two_gpus(nets.Plain), tmp_path / "net"))
    gpupickle.convert(tmp_path / "net", tmp_path / "new.pkl")
    assert nets.future(pickle.loads((tmp_path / "new.pkl").read_bytes())) == nets.future(
        nets.trained()
    )


def test_weights_have_the_names_that_save_npz_gives(two_gpus, tmp_path):
    def run():
        model, other = nets.on_two_gpus(), nets.Portable(seed=1).to_device("@cupy:1")
        (tmp_path / "net").write_bytes(pickle.dumps(model))
        gpupickle.set_weights(other, model)
        return gpupickle.weights(other)

    chainer.serializers.save_npz(tmp_path / "truth.npz", nets.trained())
    truth = {k: v.tolist() for k, v in np.load(tmp_path / "truth.npz").items() if v.ndim}
    assert {name: array.tolist() for name, array in two_gpus(run).items()} == truth
    gpupickle.set_weights(here := nets.Plain(seed=2), tmp_path / "net")
    assert {name: array.tolist() for name, array in gpupickle.weights(here).items()} == truth


def test_a_link_that_is_shared_at_two_depths_has_both_names(tmp_path):
    model = nets.Plain()
    with model.init_scope():
        model.tied = model.first[0]
    chainer.serializers.save_npz(tmp_path / "truth.npz", model)
    truth = {name for name, array in np.load(tmp_path / "truth.npz").items() if array.ndim}
    assert {"tied/W", "first/0/W"} < truth == set(gpupickle.weights(model))


def assert_predicts(output, truth, key="y", atol=2e-5):
    np.testing.assert_allclose(output.array, truth[key], atol=atol)


@pytest.mark.parametrize("name", ["functionset", "two_gpus"])
def test_function_sets_of_chainer_1(name):
    model = gpupickle.load(path := DATA / "theano-chainer" / f"chainer1_{name}.pkl")
    truth, parts = (
        np.load(path.with_suffix(".npz")),
        [model] if name == "functionset" else model.children(),
    )
    assert_predicts(sum(part.l2(F.relu(part.l1(truth["x"]))) for part in parts), truth)


def test_adams_next_step_is_the_one_that_it_would_have_taken():
    loaded = gpupickle.load(path := DATA / "theano-chainer" / "chainer7_bn_adam.pkl")
    model, truth = loaded["model"], np.load(path.with_suffix(".npz"))

    def forward(x, train):
        with chainer.using_config("train", train):
            return model.l2(F.relu(model.bn(model.l1(x))))

    assert_predicts(forward(truth["x"], False), truth)
    loss = lambda: F.softmax_cross_entropy(forward(truth["x_train"], True), truth["labels_train"])  # noqa: E731
    loaded["optimizer"].update(loss)
    # The bias before a batch norm has only rounding for a gradient, which differs by processor and
    # which Adam scales up. Without the optimizer's state, the outputs would be off by 0.4.
    assert_predicts(forward(truth["x"], False), truth, "y_after_one_step", atol=5e-3)


@pytest.mark.parametrize("path", sorted(DATA.glob("chainer/*.pkl")), ids=lambda path: path.stem)
def test_each_older_version_predicts_and_trains(path):
    model, truth = gpupickle.load(path), np.load(path.with_suffix(".npz"))

    def forward():
        return model.fc(F.relu(model.bn(model.conv(truth["x"])))) + model.embed(truth["ids"])

    with chainer.using_config("train", False):
        assert_predicts(forward(), truth)
    before = F.sum(forward() ** 2).array
    chainer.optimizers.SGD(0.001).setup(model).update(lambda: F.sum(forward() ** 2))
    assert F.sum(forward() ** 2).array < before


def test_a_chain_that_todays_cupy_pickled():
    model = gpupickle.load(path := DATA / "cupy" / "chainer_chain.pkl")
    truth, found = np.load(path.with_suffix(".npz")), gpupickle.weights(model)
    assert model.xp is np and len(found) == 6
    assert all(np.array_equal(truth[name], array) for name, array in found.items())
