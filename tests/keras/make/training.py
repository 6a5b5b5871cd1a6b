"""Train a model for a few steps before it is written, for the files of tests/data/keras.

The .npz of such a case also holds the single-device model's weights w0...
"""

import pickle

import numpy as np
from writer import CASES, K, listed

BATCH = 12


def case(function):
    """Register a function that is given the stem of its files, and writes them."""
    CASES[function.__name__] = function
    return function


def noise(tensors, rows=BATCH):
    return [np.random.randn(rows, *K.int_shape(t)[1:]).astype("float32") for t in tensors]


def scramble(model):
    """Make every array distinct, frozen ones too, so that any mix-up shows."""
    model.set_weights(
        [w + np.random.uniform(-0.3, 0.3, w.shape).astype(w.dtype) for w in model.get_weights()]
    )


def train(model, xs=None, loss="mse"):
    xs = xs or noise(model.inputs)
    scramble(model)
    model.compile(optimizer="adam", loss=loss)
    targets = noise(model.outputs, len(xs[0])) if loss else None
    for _ in range(5):
        model.train_on_batch(xs, targets)
    return xs


def write_answers(stem, xs, ys, weights, converted=()):
    arrays = {}
    for letter, values in zip("xywc", (xs, listed(ys), weights, converted)):
        arrays.update(("%s%d" % (letter, i), v) for i, v in enumerate(values))
    np.savez_compressed(stem + ".npz", **arrays)


def finish(stem, saved, single, xs=None, loss="mse", how="model"):
    """Train `saved`, check that `single` predicts the same, and write the files."""
    xs = train(saved, xs, loss)
    ys = listed(single.predict_on_batch(xs))
    for got, want in zip(listed(saved.predict_on_batch(xs)), ys):
        np.testing.assert_allclose(got, want, atol=1e-5)
    if how == "model":
        saved.save(stem + ".h5")
    elif how == "weights":
        saved.save_weights(stem + ".h5")
        with open(stem + ".template.json", "w") as handle:
            handle.write(single.to_json())
    else:
        with open(stem + ".pkl", "wb") as handle:
            pickle.dump(saved, handle)
    write_answers(stem, xs, ys, single.get_weights())
