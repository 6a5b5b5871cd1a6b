import pickle
import sys

import cloudpickle
import joblib
import numpy as np
import pytest
from nolearn.lasagne import NeuralNet

import gpupickle
from tests.estimators import X
from tests.support.savers import by_bytes
from tests.theano import nets

SAVERS = {
    "pickle 2": by_bytes(lambda obj: pickle.dumps(obj, 2)),
    "pickle 5": by_bytes(lambda obj: pickle.dumps(obj, 5)),
    "cloudpickle": by_bytes(cloudpickle.dumps),
    "joblib": (joblib.dump, joblib.load),
    "joblib compressed": (lambda obj, path: joblib.dump(obj, path, 3), joblib.load),
    "joblib mmap": (joblib.dump, lambda path: joblib.load(path, "r")),
    "gpupickle": (gpupickle.dump, gpupickle.load),
}


def assert_same(found, expected):
    now, labels, later, history = found
    assert labels.tolist() == expected[1].tolist() and len(history) == 4
    for pair in (now, expected[0]), (later, expected[2]), (history, expected[3]):
        np.testing.assert_allclose(*pair, atol=1e-5)


@pytest.mark.parametrize("case", nets.CASES)
def test_a_pipeline_from_a_gpu_predicts_and_goes_on_training(gpu, tmp_path, case):
    def save():
        pipeline = nets.fitted(case)
        assert type(pipeline[-1].get_all_params()[0]).__name__ == "GpuArraySharedVariable"
        for name, (dump, _) in SAVERS.items():
            dump(pipeline, tmp_path / name)
        return nets.future(pipeline, case)

    expected = gpu(save)
    assert b"gpuarray" not in (tmp_path / "pickle 2").read_bytes().replace(b"theano/gpuarray", b"")
    for name, (_, load) in SAVERS.items():
        assert_same(nets.future(load(tmp_path / name), case), expected)


@pytest.mark.parametrize(
    ("dumps", "loads"),
    [
        (gpupickle.dumps, gpupickle.loads),
        (gpupickle.dumps, pickle.loads),
        (pickle.dumps, gpupickle.loads),
    ],
)
def test_a_net_without_the_mixin(gpu, dumps, loads):
    def save():
        pipeline = nets.fitted("instances", NeuralNet)
        return dumps(pipeline), nets.future(pipeline, "instances")

    data, expected = gpu(save)
    assert_same(nets.future(loads(data), "instances"), expected)


@pytest.mark.parametrize("case", ["specs", "instances"])
def test_an_unfitted_net_stays_unfitted(gpu, case):
    pipeline = pickle.loads(gpu(lambda: pickle.dumps(nets.unfitted(case))))
    assert not hasattr(pipeline[-1], "layers_")
    assert pipeline.fit(X, nets.labels(case)).predict(X).shape == (len(X),)


def test_a_shared_learning_rate_is_still_the_one_that_training_uses(gpu):
    pipeline = pickle.loads(gpu(lambda: pickle.dumps(nets.fitted("shared rate"))))
    net = pipeline[-1]
    assert net.update_learning_rate in [spec.variable for spec in net.train_iter_.maker.inputs]


def test_3000_layers_need_no_recursion_limit(gpu, tmp_path):
    def save():
        holder, limit = nets.Holder(nets.deep(3000)), sys.getrecursionlimit()
        sys.setrecursionlimit(1000)
        for name, (dump, _) in SAVERS.items():
            dump(holder, tmp_path / name)
        sys.setrecursionlimit(limit)
        return nets.output(holder.last, X)

    expected = gpu(save)
    for name, (_, load) in SAVERS.items():
        np.testing.assert_allclose(nets.output(load(tmp_path / name).last, X), expected, atol=1e-6)


def test_weights_go_by_layer_name_between_live_nets_and_files(gpu, tmp_path):
    def train():
        source, target = nets.fitted("specs"), nets.fitted("label encoder")
        source.fit(X, nets.labels("specs"))
        assert source[-1].__getstate__()["params"].keys() == gpupickle.weights(source[-1]).keys()
        gpupickle.set_weights(target[-1], source[-1])
        joblib.dump(source[-1], tmp_path / "net")
        return list(gpupickle.weights(source[-1])), source.predict_proba(X), target.predict_proba(X)

    names, expected, copied = gpu(train)
    assert names == ["hidden.W", "hidden.b", "dense2.W", "dense2.b"]
    here = nets.fitted("specs")
    gpupickle.set_weights(here[-1], tmp_path / "net")
    for found in copied, here.predict_proba(X):
        np.testing.assert_allclose(found, expected, atol=1e-6)
