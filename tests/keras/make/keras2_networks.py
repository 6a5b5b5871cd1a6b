"""Whole networks, unusual wrappers, and ways to confuse the matching of arrays to layers.

The stock architectures get three filters a layer, unless FULL_SIZE is set in the environment.
"""

import contextlib
import os

import numpy as np
from writer import ROWS, K, L, Model, Sequential, by_hand, case, join, keras, tf, wrap


@contextlib.contextmanager
def narrowed():
    def narrow(original):
        def init(self, filters, *args, **options):
            original(self, 3 if (filters or 0) >= 32 else filters, *args, **options)

        return init

    kinds = [] if os.environ.get("FULL_SIZE") else [L.Conv2D, L.SeparableConv2D]
    originals = {kind: kind.__init__ for kind in kinds}
    for kind, original in originals.items():
        kind.__init__ = narrow(original)
    try:
        yield
    finally:
        for kind, original in originals.items():
            kind.__init__ = original


def application(name, build, size):
    def run():
        with narrowed():
            options = {"weights": None, "include_top": False, "input_shape": (size, size, 3)}
            return getattr(keras.applications, build)(**options)

    run.__name__ = name
    case(run)


application("xception", "Xception", 71)
application("inception_resnet", "InceptionResNetV2", 139 if keras.__version__ < "2.2" else 75)
application("mobilenet", "MobileNet", 128 if keras.__version__ < "2.2" else 32)
application("mobilenet_v2", "MobileNetV2", 32)
application("resnet", "ResNet50", 197 if keras.__version__ < "2.2" else 32)
if os.environ.get("FULL_SIZE"):
    application("densenet", "DenseNet121", 32)
    application("nasnet", "NASNetMobile", 32)


def space_to_depth_x2(x):
    return tf.nn.space_to_depth(x, block_size=2)


@case
def yolo():
    def block(x, filters, size, strides=1):
        if strides > 1:
            x = L.ZeroPadding2D(((1, 0), (1, 0)))(x)
        padding = "valid" if strides > 1 else "same"
        penalty = keras.regularizers.l2(5e-4)
        options = {"padding": padding, "use_bias": False, "kernel_regularizer": penalty}
        x = L.Conv2D(filters, size, strides=strides, **options)(x)
        return L.LeakyReLU(0.1)(L.BatchNormalization()(x))

    image = L.Input((None, None, 3))
    scales = [block(image, 4, 3)]
    for _ in range(3):
        x = block(scales[-1], 4, 3, strides=2)
        scales.append(L.Add()([x, block(block(x, 2, 1), 4, 3)]))
    for layer in Model(image, scales[1]).layers:
        layer.trainable = False
    folded = L.Lambda(space_to_depth_x2, lambda shape: (None, None, None, 16))(scales[2])
    coarse = block(L.concatenate([folded, scales[3]]), 4, 3)
    fine = block(L.concatenate([L.UpSampling2D()(coarse), scales[2]]), 4, 3)
    model = Model(image, [L.Conv2D(6, 1)(coarse), L.Conv2D(6, 1)(fine)])
    return {"single": model, "inputs": [np.random.rand(ROWS, 16, 16, 3).astype("float32")]}


@case
def input_tensor():
    placeholder = tf.placeholder("float32", (ROWS, 5))
    x = L.Input(tensor=placeholder)
    single = Model(x, L.Dense(2)(L.BatchNormalization()(L.Dense(3)(x))))
    row = L.Input((5,))
    inputs = [np.random.rand(ROWS, 5).astype("float32")]
    return {"single": Model(row, single(row)), "saved": wrap(single), "inputs": inputs}


def squares(count=3, **options):
    layers = [L.Dense(4, activation="tanh", input_shape=(4,), **options)]
    return Sequential(layers + [L.Dense(4, activation="tanh") for _ in range(count - 1)])


def chained(*layers):
    x = y = L.Input((4,))
    for layer in layers:
        y = layer(y)
    return Model(x, y)


def slice_batch(x, n_gpus, part):
    length = K.shape(x)[0] // n_gpus
    if part == n_gpus - 1:
        return x[part * length :]
    return x[part * length : (part + 1) * length]


@case
def other_slicer():
    def share(x, part):
        return L.Lambda(slice_batch, lambda shape: shape, arguments={"n_gpus": 2, "part": part})(x)

    model = squares()
    return {"single": model, "saved": by_hand(model, share)}


def rotate(x, i, parts):
    step = i * tf.shape(x)[1] // parts
    return tf.concat([x[:, step:], x[:, :step]], 1)


@case
def decoy_rotations():
    """A wrapper's graph, arguments and shapes, but each tower sees the whole batch."""
    x, shared = L.Input((4,)), squares()
    views = [L.Lambda(rotate, (4,), arguments={"i": i, "parts": 2})(x) for i in range(2)]
    model = Model(x, join([shared(view) for view in views]))
    return {"single": model, "saved": model}


@case
def wrapper_as_layer():
    template, before, after = squares(), L.Dense(4), L.Dense(4)
    return {
        "single": chained(before, template, after),
        "saved": chained(before, wrap(template), after),
    }


@case
def head_on_one_output():
    x = L.Input((4,))
    template, head = Model(x, [L.Dense(4)(x), L.Dense(4)(x)]), L.Dense(4)
    wrapper, row = wrap(template), L.Input((4,))
    saved = Model(wrapper.inputs, head(wrapper.outputs[1]))
    return {"single": Model(row, head(template(row)[1])), "saved": saved}


@case
def deeply_nested():
    frozen = chained(L.Dense(4), L.BatchNormalization(), squares(2, trainable=False))
    frozen.trainable = False
    middle = chained(L.BatchNormalization(), frozen, squares(1), L.Dense(4))
    return chained(L.Dense(4, trainable=False), middle, middle, L.Dense(4))


@case
def nested_with_two_outputs():
    a, b = L.Input((4,)), L.Input((4,))
    inner = Model([a, b], [L.Dense(4)(L.add([a, b])), L.Dense(4)(b)])
    x = L.Input((4,))
    first = inner([x, L.Dense(4)(x)])
    return Model(x, inner(first[::-1]) + first[:1])


@case
def shared_at_two_depths():
    a, b = L.Dense(4, activation="tanh"), L.Dense(4, activation="tanh")
    x = L.Input((4,))
    return Model(x, [L.Dense(4)(x), a(b(a(L.Dense(4)(b(x))))), L.Dense(4)(L.Dense(4)(x))])


@case
def shared_between_models():
    shared = L.Dense(4, activation="tanh")
    return chained(chained(shared, L.Dense(4)), chained(L.Dense(4), shared))


@case
def same_names():
    twins = [chained(L.Dense(4, name="fc"), L.Dense(4, name="out")) for _ in range(2)]
    return chained(twins[0], twins[1], L.Dense(2))


@case
def renamed():
    model = squares(trainable=False)
    names = [layer.name for layer in model.layers]
    for layer, name in zip(model.layers, names[1:] + names[:1]):
        setattr(layer, "_name" if hasattr(layer, "_name") else "name", name)
    return chained(*model.layers)


@case
def frames():
    encoder = Sequential([L.Dense(4, input_shape=(4,)), L.BatchNormalization(), L.Dense(4)])
    x = L.Input((3, 4))
    y = L.TimeDistributed(chained(L.Dense(4)))(L.TimeDistributed(encoder)(x))
    return Model(x, L.LSTM(4)(L.TimeDistributed(L.Dense(4))(y)))


@case
def frozen_wrappers():
    """Stays nested, so the new file must order these as the new Keras does."""
    x = L.Input((2, 3, 3, 2))
    y = L.ConvLSTM2D(2, 1, return_sequences=True, trainable=False)(x)
    y = L.Reshape((9, 4))(L.ConvLSTM2D(2, 1, return_sequences=True)(y))
    y = L.TimeDistributed(L.Dense(4, trainable=False))(y)
    y = L.Bidirectional(L.GRU(2, return_sequences=True), trainable=False)(y)
    y = L.LSTM(4, return_sequences=True, trainable=False)(y)
    y = L.LSTM(4)(L.TimeDistributed(L.BatchNormalization())(y))
    outer = L.Input((2, 3, 3, 2))
    return Model(outer, L.Dense(4)(Model(x, L.Dense(4)(y))(outer)))


@case
def sequential_of_models():
    base = chained(L.Dense(4), L.BatchNormalization())
    return Sequential([base, L.Dense(4), squares(1)])


@case
def weights_renumbered():
    """The architecture comes from a second run of the code, and has no frozen flag."""
    return {"single": squares(trainable=False), "architecture": squares()}


@case
def weights_relocated():
    saved = wrap(chained(squares(2, trainable=False), L.BatchNormalization()), cpu_relocation=True)
    clone = next(layer for layer in saved.layers if isinstance(layer, Model))
    return {"single": clone, "saved": saved, "architecture": clone}


@case
def weights_recurrent():
    layers = [L.Bidirectional(L.LSTM(2, return_sequences=True), input_shape=(3, 4)), L.GRU(2)]
    model = Sequential(layers)
    return {"single": model, "architecture": model}


@case
def compiled():
    x = L.Input((4,))
    model = Model(x, [L.Dense(3, activation="softmax", name="kind")(x), L.Dense(1, name="size")(x)])
    saved = wrap(model)
    kind, size = saved.output_names
    settings = {
        "optimizer": keras.optimizers.RMSprop(0.02, rho=0.8, decay=0.5, clipvalue=2.0),
        "loss": {kind: "categorical_crossentropy", size: "mae"},
        "loss_weights": {kind: 1.0, size: 0.25},
        "metrics": {kind: ["accuracy"], size: "mse"},
    }
    return {"single": model, "saved": saved, "settings": settings}


def dice(truth, guess):
    return K.mean(truth * guess)


@case
def own_loss():
    return {"single": squares(), "settings": {"optimizer": "nadam", "loss": dice}}


@case
def loss_objects():
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    settings = {
        "optimizer": keras.optimizers.SGD(rate, momentum=0.9),
        "loss": keras.losses.BinaryCrossentropy(from_logits=True),
        "metrics": [keras.metrics.MeanAbsoluteError(), "accuracy"],
    }
    return {"single": squares(), "settings": settings}


class Attention(L.Layer):
    """A user's layer whose name Keras took later, with an array that does not train."""

    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=(4,), initializer="ones")
        self.shift = self.add_weight(name="shift", shape=(4,), initializer="ones", trainable=False)
        self.built = True

    def call(self, x):
        return x * self.gain + self.shift


def mish(x):
    return x * K.tanh(K.softplus(x))


def times(factor):
    def multiply(x):
        return x * factor

    return multiply


@case
def own_code():
    inner = chained(Attention(), L.BatchNormalization(), Attention(), L.Dense(4, activation=mish))
    closures = [L.Lambda(times(2.0), name="twice"), L.Lambda(times(3.0), name="thrice")]
    return chained(Attention(), inner, *closures)
