"""Multi-GPU and CuDNN files of the old Keras versions, back on one device."""

import importlib
import json
import marshal
import os
import re
import tarfile
import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gpupickle
from gpupickle.cli import main
from tests.keras import usercode
from tests.support.workers import CORPUS, ROOT, fresh, needs_corpus

pytestmark = pytest.mark.filterwarnings("ignore:The optimizer's state")

DATA = ROOT / "tests" / "data" / "keras"
MANIFEST = {entry["file"]: entry for entry in json.loads((DATA / "manifest.json").read_text())}
FILES = [name for name in MANIFEST if (DATA / name).with_suffix(".npz").exists()]
with tarfile.open(DATA.with_name("keras-layers.tar.xz")) as archive:
    GENERATED = sorted(name[2:] for name in archive.getnames() if name.endswith(".h5"))
if not os.environ.get("EVERY_KERAS_FILE"):  # which takes minutes: else each case once, by turns
    cases = sorted({name.partition("_")[2] for name in GENERATED})
    twins = [
        [name for name in GENERATED if name[5:] == case and "k122" not in name] for case in cases
    ]
    GENERATED = [name for name in GENERATED if "k122" in name]
    GENERATED += [names[number % len(names)] for number, names in enumerate(twins) if names]


def version(keras):
    return 3 if keras.__name__ == "keras" else 2


def architecture_of(path):
    template = path.with_suffix(".template.json")
    return template if template.exists() else None


def recovered(path, keras):
    objects = usercode.custom_objects(keras)
    if "own_code" not in path.name:
        del objects["Attention"]  # which there hides Keras's own, on purpose
    return gpupickle.keras.load_model(path, objects, architecture_of(path), keras=version(keras))


def assert_recorded_outputs(model, path):
    truth = np.load(path.with_suffix(".npz"))
    inputs, expected = (
        [truth[k] for k in sorted(truth, key=lambda k: int(k[1:])) if k[0] == c] for c in "xy"
    )
    inputs = [tf.constant(x) for x in inputs]
    outputs = tf.nest.flatten(model(inputs if len(inputs) > 1 else inputs[0], training=False))
    assert len(outputs) == len(expected)
    for output, y in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(np.asarray(output), y, atol=1e-5, rtol=1e-5)


def test_stored_bytecode_is_never_unmarshalled(keras, monkeypatch, tmp_path):
    def use(name):
        assert_recorded_outputs(
            recovered(DATA / "k224_user_lambda.h5", keras), DATA / "k224_user_lambda.h5"
        )
        gpupickle.convert(DATA / "k224_mlp.h5", tmp_path / name)

    use("first.h5")  # since importing unmarshals too
    monkeypatch.setattr(marshal, "loads", None)
    use("second.h5")


@pytest.mark.parametrize("file", FILES)
def test_each_file_gives_its_recorded_outputs(keras, file, tmp_path):
    model = recovered(DATA / file, keras)
    assert_recorded_outputs(model, DATA / file)
    joins = [layer for layer in model._flatten_layers() if getattr(layer, "axis", None) == 0]
    assert len(joins) == ("decoy" in file)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model uses code")
        options = {"keras": version(keras), "architecture": architecture_of(DATA / file)}
        gpupickle.convert(DATA / file, tmp_path / "single.h5", **options)
    by_keras = keras.models.load_model(
        tmp_path / "single.h5", usercode.custom_objects(keras), compile=False
    )
    assert_recorded_outputs(by_keras, DATA / file)


# By the target Keras and the file: what cannot be given the same outputs.
REFUSALS = {
    "refused|k2(09|24)_dot_of_images": "layer 'culprit'",
    "3/.*_local|3/tf22_added_loss": "Keras 3 lacks",
    "_renamed": "cannot tell which weights",
    "tf22_mask_dropped|2/k209_masked_characters": "would get another mask",
    "k209_cells": "units",  # which that Keras did not save
}


@pytest.mark.filterwarnings("ignore:The layer 'dense' was shared")
@pytest.mark.parametrize("file", GENERATED)
def test_stock_layers_large_architectures_and_odd_wrappers(keras, layers, file):
    refusals = (
        why for cases, why in REFUSALS.items() if re.search(cases, f"{version(keras)}/{file}")
    )
    if why := next(refusals, None):
        with pytest.raises(gpupickle.LoadError, match=why):
            recovered(layers / file, keras)
    else:
        assert_recorded_outputs(recovered(layers / file, keras), layers / file)


@pytest.mark.parametrize("file", [f for f in FILES if "frozen" in f or "lstm" in f or "gru" in f])
def test_set_weights_takes_these_files(keras, file):
    model = recovered(DATA / file, keras)
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    gpupickle.set_weights(model, DATA / file)
    assert_recorded_outputs(model, DATA / file)


def test_frozen_flags_and_compile_settings_are_kept(keras):
    frozen = recovered(DATA / "k224_conv_bn_frozen.h5", keras)
    assert sum(not layer.trainable for layer in frozen.layers if layer.weights) == 1
    with pytest.warns(gpupickle.GPUPickleWarning, match="optimizer's state was left out"):
        model = recovered(DATA / "k224_multi_io.h5", keras)
    truth = np.load(DATA / "k224_multi_io.npz")
    history = model.fit([truth["x0"], truth["x1"]], [truth["y0"], truth["y1"]], verbose=0).history
    assert np.isfinite(history["loss"][0])


def test_all_user_code_is_listed_at_once(keras):
    with pytest.raises(gpupickle.MissingCodeError) as caught:
        gpupickle.keras.load_model(DATA / "k224_vae.h5", keras=version(keras))
    line = 'custom_objects={"sampling": sampling, "CustomVariationalLayer": CustomVariationalLayer}'
    assert line in str(caught.value)


def test_a_weights_only_file_asks_for_the_architecture():
    with pytest.raises(gpupickle.LoadError, match="architecture="):
        gpupickle.keras.load_model(DATA / "k224_weights_bn.h5")


def old_file(path, *layers, shape=(3, 2)):
    """Save some layers as tf_keras does. Returns an input, and their output for it."""
    model = tf_keras.Sequential([tf_keras.Input(shape), *layers])
    model.save(path)
    x = np.linspace(-2, 2, 2 * np.prod(shape), dtype="float32").reshape(2, *shape)
    return x, model(x)


def test_a_custom_layer_that_names_hard_sigmoid_asks_for_the_old_one(tmp_path):
    def gate(keras):
        class Gate(keras.layers.Layer):
            def __init__(self, squash, **options):
                super().__init__(**options)
                self.squash, self.function = squash, keras.activations.get(squash)

            def call(self, x):
                return self.function(x)

            def get_config(self):
                return super().get_config() | {"squash": self.squash}

        return Gate

    x, y = old_file(path := tmp_path / "old.h5", gate(tf_keras)("hard_sigmoid"))
    objects = {"Gate": gate(importlib.import_module("keras"))}
    with pytest.raises(gpupickle.MissingCodeError, match=r"'old_hard_sigmoid'.*clip\(0.2"):
        gpupickle.keras.load_model(path, objects, keras=3)
    objects["old_hard_sigmoid"] = lambda x: tf.clip_by_value(0.2 * x + 0.5, 0, 1)
    np.testing.assert_allclose(gpupickle.keras.load_model(path, objects, keras=3)(x), y, atol=1e-6)


def test_weights_for_other_gates_are_refused(keras, tmp_path):
    old_file(tmp_path / "old.h5", tf_keras.layers.LSTM(2, recurrent_activation="hard_sigmoid"))
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.LSTM(2)])
    before = model.get_weights()
    with pytest.raises(ValueError, match="trained with 'hard_sigmoid'"):
        gpupickle.set_weights(model, tmp_path / "old.h5")
    assert all(map(np.array_equal, model.get_weights(), before))


def test_a_file_that_keras_would_load_wrongly_is_not_written(layers, tmp_path):
    frozen = tf_keras.layers.ConvLSTM2D(1, 1, trainable=False)
    old_file(tmp_path / "frozen.h5", frozen, shape=(2, 2, 2, 1))
    for name in "GRU", "SimpleRNN":
        stack = [tf_keras.Input((3, 2)), getattr(tf_keras.layers, name)(2)]
        tf_keras.Sequential(stack).save_weights(tmp_path / f"{name}.h5")
    for source, keras, why in (
        (tmp_path / "frozen.h5", 3, "is frozen"),
        (tmp_path / "GRU.h5", 3, "hard_sigmoid gates"),
        (layers / "k224_masked_sequential.h5", 2, "repeats its last output"),
    ):
        with pytest.raises(gpupickle.LoadError, match=why):
            gpupickle.convert(source, tmp_path / "new.h5", keras=keras)
        assert not (tmp_path / "new.h5").exists()
    gpupickle.convert(tmp_path / "SimpleRNN.h5", tmp_path / "new.h5")


def train_vae(library):
    importlib.import_module("tests.keras.conftest")
    keras = importlib.import_module(library)
    keras.utils.set_random_seed(0)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"]).scope():
        with warnings.catch_warnings(action="ignore", category=gpupickle.GPUPickleWarning):
            vae = recovered(DATA / "k224_vae.h5", keras)
        vae.compile(keras.optimizers.Adam(0.02))
    x = np.random.default_rng(0).random((24, 10), "float32")
    return vae.fit(x, batch_size=12, epochs=10, verbose=0).history["loss"]


def test_the_vae_trains_at_batch_12_on_three_devices(keras):
    losses = fresh(train_vae, keras.__name__)  # two strategies in one process can collide
    assert np.isfinite(losses).all() and losses[-1] < losses[0]


def test_converting_needs_no_keras(tmp_path):
    arguments = ["convert", str(DATA / "tf22_siamese.h5"), str(tmp_path / "single.h5")]
    assert fresh(main, arguments, without=["keras", "tf_keras", "tensorflow"]) == 0
    import keras

    assert_recorded_outputs(
        keras.models.load_model(tmp_path / "single.h5", compile=False), DATA / "tf22_siamese.h5"
    )


@needs_corpus
def test_public_files_convert(keras, tmp_path):
    detector, text = sorted((CORPUS / "keras" / "real").glob("*.hdf5"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gpupickle.GPUPickleWarning)
        for source, name in (detector, "detector.h5"), (text, "text.h5"):
            gpupickle.convert(source, tmp_path / name, keras=version(keras))
    model = keras.models.load_model(tmp_path / "detector.h5", compile=False)
    assert all(np.isfinite(y).all() for y in model(np.ones((1, *model.input_shape[1:]), "float32")))
    biases = [
        w.shape
        for name, w in gpupickle.weights(tmp_path / "text.h5").items()
        if "rnn" in name and w.ndim == 1
    ]
    assert biases == [(512,), (512,)]
