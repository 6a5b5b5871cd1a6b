import io
import pickle

import numpy as np
import pytest
from thinc.api import Relu, Softmax, chain

import gpupickle

X = np.linspace(-1, 1, 12, dtype="f4").reshape(3, 4)


def make():
    np.random.seed(0)
    model = chain(Relu(5, 4), Softmax(2, 5, init_W=lambda ops, shape: np.eye(*shape, dtype="f4")))
    model.initialize()
    for layer in model.walk():
        layer.init = None  # which is a lambda
    return model


def on_gpu(dumps):
    model = make()
    model.to_gpu(0)
    return dumps(model)


@pytest.mark.parametrize(
    ("dumps", "loads"),
    [
        (gpupickle.dumps, gpupickle.loads),
        (gpupickle.dumps, pickle.loads),
        (pickle.dumps, gpupickle.loads),
    ],
)
def test_a_model_predicts_on_the_cpu_after_to_gpu(one_gpu, no_gpu, dumps, loads):
    data = one_gpu(on_gpu, dumps)
    assert np.array_equal(no_gpu(lambda: loads(data).predict(X)), make().predict(X))


def test_their_file_predicts_after_convert(one_gpu, tmp_path):
    gpupickle.convert(io.BytesIO(one_gpu(on_gpu, pickle.dumps)), tmp_path / "new.pkl")
    assert np.array_equal(
        pickle.loads((tmp_path / "new.pkl").read_bytes()).predict(X), make().predict(X)
    )


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_it_keeps_its_gpu(two_gpus, dumps):
    def reload():
        layer = gpupickle.loads(on_gpu(dumps), device="cuda:1").layers[0]
        return layer.ops.name, layer.ops.device_id, layer.get_param("W").device.id

    assert two_gpus(reload) == ("cupy", 1, 1)
