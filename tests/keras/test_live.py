"""Live models of either Keras."""

import importlib
import pickle
import shutil
import warnings

import numpy as np
import pytest
import tensorflow as tf

import gpupickle
from tests.support.docs import examples
from tests.support.workers import ROOT, Worker, fresh, script

X = np.linspace(-1, 1, 72, dtype="float32").reshape(6, 3, 4)

PROGRAM = """
import sys, numpy as np, tensorflow as tf, gpupickle
keras = __import__(sys.argv[1])
X = np.linspace(-1, 1, 72, dtype="float32").reshape(6, 3, 4)

class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:])
    def call(self, x):
        return x * self.gain

x = keras.Input((3, 4), batch_size=6)
y = keras.layers.Lambda(lambda t: tf.nn.l2_normalize(t, 1))(x)
model = keras.Model(x, keras.layers.LSTM(2, stateful=True)(Gain()(y)))
model(X)
gpupickle.dump(model, sys.argv[2])
np.save(sys.argv[3], [model(X), model(X)])
"""


def test_a_lambda_a_custom_layer_and_a_state_reach_a_fresh_process(keras, tmp_path):
    script(PROGRAM, keras.__name__, tmp_path / "model", tmp_path / "next.npy")
    expected = np.load(tmp_path / "next.npy")
    assert not np.allclose(*expected)
    for loads in gpupickle.loads, pickle.loads:
        model = loads((tmp_path / "model").read_bytes())
        np.testing.assert_allclose([model(X), model(X)], expected, atol=1e-6)


def build(keras, seed=0):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((3, 4)), layers.GRU(3), layers.BatchNormalization(), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.1), "mse")
    return model


def test_weights_move_between_live_models_and_files(keras, tmp_path):
    source = build(keras)
    gpupickle.dump(source, tmp_path / "model")
    with Worker(without=["keras", "tf_keras", "tensorflow"]) as bare:
        stored = bare(gpupickle.weights, tmp_path / "model")
    assert [name for name in stored if "states" not in name] == list(gpupickle.weights(source))
    for offered in source, stored, tmp_path / "model":
        gpupickle.set_weights(target := build(keras, seed=1), offered)
        assert np.array_equal(target(X), source(X))


def test_a_callback_saves_under_a_strategy_and_training_resumes_on_another(keras, tmp_path):
    def plain():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((3, 4)), keras.layers.Flatten(), keras.layers.Dense(1)]
        )
        model.compile(keras.optimizers.Adam(0.1), "mse")
        return model

    def fit(model, epochs, callbacks=()):
        model.fit(X, X[:, 0, :1], 6, epochs, 0, list(callbacks), shuffle=False)
        return np.asarray(model(X))

    class Checkpoint(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            gpupickle.dump(self.model, tmp_path / "checkpoint")

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"]).scope():
        model = plain()
    fit(model, 2, [Checkpoint()])

    def resume():  # in a process of its own, since TensorFlow has one group of replicas in each
        importlib.import_module("tests.keras.conftest")
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            resumed = gpupickle.load(tmp_path / "checkpoint")
        assert resumed.distribute_strategy.num_replicas_in_sync == 2
        return fit(resumed, 2)

    expected = fit(plain(), 4)
    for outputs in fresh(resume), fit(gpupickle.load(tmp_path / "checkpoint"), 2):
        np.testing.assert_allclose(outputs, expected, atol=1e-5)


def test_the_manuals_examples(tmp_path):
    for name, copy in ("k224_mlp.h5", "multi_gpu.h5"), ("k224_vae.h5", "vae.h5"):
        shutil.copy(ROOT / "tests" / "data" / "keras" / name, tmp_path / copy)
    start = "import numpy, tests.keras.conftest\ndevices = ['CPU:0', 'CPU:1', 'CPU:2']\n"
    start += "x_train = numpy.random.rand(24, 10)\n"
    end = "print(vae.distribute_strategy.num_replicas_in_sync, vae.optimizer.iterations.numpy())"
    assert script(start + examples("keras") + end, cwd=tmp_path).stdout == "2 4\n"


@pytest.mark.parametrize("legacy", [False, True])
def test_a_models_other_optimizers_resume(keras, legacy):
    if legacy and keras.__name__ == "keras":
        pytest.skip("only tf_keras has legacy optimizers")
    adam = (keras.optimizers.legacy if legacy else keras.optimizers).Adam

    class Rivals(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.first, self.second = keras.layers.Dense(3), keras.layers.Dense(1)
            self.own = adam(0.1)

        def call(self, x):
            return self.second(self.first(x))

        def step(self):
            for layer, optimizer in (self.first, self.own), (self.second, self.given["second"]):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(self(X) ** 2)
                gradients = tape.gradient(loss, layer.weights)
                optimizer.apply_gradients(zip(gradients, layer.weights, strict=True))
            return np.asarray(self(X))

    model = Rivals()
    model.given = {"second": adam(0.3)}
    model(X)
    model.step()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the code of")
        loaded = gpupickle.loads(gpupickle.dumps(model))
    np.testing.assert_allclose(loaded.step(), model.step(), atol=1e-6)
