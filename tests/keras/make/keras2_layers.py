"""The stock layers of Keras 2.0 to 2.3 and of tf.keras up to TensorFlow 2.2."""

import numpy as np
from writer import ROWS, VERSION, K, L, Model, Sequential, case, keras, tf


def fan(shape, layers, dtype=None):
    """One input, and the outputs of each layer that this Keras has."""
    x = L.Input(shape, dtype=dtype)
    outputs = []
    for make in layers:
        try:
            output = make()(x)
        except (AttributeError, TypeError):
            continue
        outputs.extend(output if isinstance(output, list) else [output])
    return Model(x, outputs)


@case
def core():
    rules, limits, starts = keras.regularizers, keras.constraints, keras.initializers
    activations = ["elu", "selu", "softplus", "softsign", "hard_sigmoid", "softmax"]
    layers = [lambda name=name: L.Activation(name) for name in activations] + [
        lambda: L.Dense(3, kernel_regularizer=rules.l2(0.1), activity_regularizer=rules.l1(0.1)),
        lambda: L.Dense(3, kernel_constraint=limits.max_norm(2), bias_constraint=limits.non_neg()),
        lambda: L.Dense(3, use_bias=False, activation="hard_sigmoid"),
        lambda: L.Dense(3, kernel_initializer="he_normal", bias_initializer=starts.Constant(0.1)),
        lambda: L.Dense(3, kernel_initializer=starts.TruncatedNormal(seed=1)),
        lambda: L.RepeatVector(2),
        lambda: L.Reshape((-1, 3)),
        lambda: L.LeakyReLU(0.1),
        lambda: L.PReLU(),
        lambda: L.ELU(0.7),
        lambda: L.ThresholdedReLU(0.4),
        lambda: L.ReLU(0.5),
        lambda: L.ReLU(1.0, negative_slope=0.1, threshold=0.3),
        lambda: L.Softmax(),
        lambda: L.GaussianNoise(0.5),
        lambda: L.GaussianDropout(0.2),
        lambda: L.AlphaDropout(0.2),
        lambda: L.Dropout(0.2, noise_shape=(1, 6), seed=3),
        lambda: L.ActivityRegularization(l1=0.1),
        lambda: L.BatchNormalization(center=False),
        lambda: L.BatchNormalization(scale=False, epsilon=1e-5),
        lambda: L.BatchNormalization(center=False, scale=False),
        lambda: L.LayerNormalization(),
    ]
    return fan((6,), layers)


@case
def conv1d():
    layers = [
        lambda: L.Conv1D(3, 2, strides=2, padding="same", activation="hard_sigmoid"),
        lambda: L.Conv1D(3, 2, dilation_rate=2, padding="causal"),
        lambda: L.SeparableConv1D(3, 2, depth_multiplier=2),
        lambda: L.MaxPooling1D(3, strides=2),
        lambda: L.AveragePooling1D(2, padding="same"),
        lambda: L.GlobalMaxPooling1D(),
        lambda: L.GlobalAveragePooling1D(),
        lambda: L.UpSampling1D(3),
        lambda: L.ZeroPadding1D((1, 2)),
        lambda: L.Cropping1D((1, 2)),
        lambda: L.SpatialDropout1D(0.2),
        lambda: L.Permute((2, 1)),
        lambda: L.Softmax(axis=1),
        lambda: L.BatchNormalization(axis=1),
        lambda: L.LayerNormalization(axis=[1, 2]),
    ]
    return fan((7, 3), layers)


def images(**options):
    return [
        lambda: L.Conv2D(4, (2, 3), strides=(2, 1), padding="same", **options),
        lambda: L.Conv2D(4, 2, dilation_rate=2, **options),
        lambda: L.SeparableConv2D(4, 2, depth_multiplier=2, activation="hard_sigmoid", **options),
        lambda: L.DepthwiseConv2D(3, strides=2, depth_multiplier=2, padding="same", **options),
        lambda: L.Conv2DTranspose(2, 3, strides=2, padding="same", **options),
        lambda: L.Conv2DTranspose(2, (2, 4), strides=(3, 2), **options),
        lambda: L.MaxPooling2D((2, 3), **options),
        lambda: L.AveragePooling2D(3, strides=2, padding="same", **options),
        lambda: L.GlobalAveragePooling2D(**options),
        lambda: L.GlobalMaxPooling2D(**options),
        lambda: L.UpSampling2D((2, 3), **options),
        lambda: L.UpSampling2D((2, 4), interpolation="bilinear", **options),
        lambda: L.ZeroPadding2D(((0, 1), (2, 3)), **options),
        lambda: L.Cropping2D(((1, 0), (2, 1)), **options),
        lambda: L.SpatialDropout2D(0.2, **options),
        lambda: L.Flatten(**options),
        lambda: L.PReLU(shared_axes=[1, 2]),
    ]


@case
def conv2d():
    return fan((6, 7, 3), images())


@case
def channels_first():
    return fan((3, 6, 7), images(data_format="channels_first"))


@case
def output_padding():
    layers = [
        lambda: L.Conv2DTranspose(2, 3, strides=2, padding="same", output_padding=1),
        lambda: L.Conv2DTranspose(2, 3, strides=2, padding="same", output_padding=0),
        lambda: L.Conv2DTranspose(2, 4, strides=2, padding="same", output_padding=1),
        lambda: L.Conv2DTranspose(2, 3, strides=2, output_padding=1),
        lambda: L.Conv2DTranspose(2, 3, dilation_rate=2),
    ]
    return fan((4, 4, 2), layers)


@case
def local():
    layers = [
        lambda: L.LocallyConnected2D(2, (3, 2), strides=(1, 2), activation="hard_sigmoid"),
        lambda: L.LocallyConnected2D(2, 2, trainable=False),
    ]
    return fan((5, 6, 3), layers)


@case
def conv3d():
    layers = [
        lambda: L.Conv3D(2, (2, 1, 3)),
        lambda: L.Conv3DTranspose(2, 2, strides=2),
        lambda: L.MaxPooling3D(),
        lambda: L.AveragePooling3D(),
        lambda: L.GlobalMaxPooling3D(),
        lambda: L.GlobalAveragePooling3D(),
        lambda: L.UpSampling3D((1, 2, 1)),
        lambda: L.ZeroPadding3D((1, 0, 2)),
        lambda: L.Cropping3D(),
        lambda: L.SpatialDropout3D(0.2),
        lambda: L.ConvLSTM2D(2, 3, padding="same", return_sequences=True),
        lambda: L.TimeDistributed(L.Conv2D(2, 2)),
        lambda: L.TimeDistributed(L.BatchNormalization()),
        lambda: L.TimeDistributed(L.Activation("hard_sigmoid")),
        lambda: L.TimeDistributed(L.Flatten()),
    ]
    return fan((4, 4, 4, 2), layers)


@case
def recurrent():
    layers = [
        lambda: L.SimpleRNN(3, return_sequences=True, activation="hard_sigmoid"),
        lambda: L.GRU(3, dropout=0.1, recurrent_dropout=0.1, implementation=2),
        lambda: L.GRU(3, reset_after=True, recurrent_activation="hard_sigmoid"),
        lambda: L.GRU(3, go_backwards=True, use_bias=False, activation="hard_sigmoid"),
        lambda: L.LSTM(3, return_state=True, unroll=True),
        lambda: L.LSTM(3, recurrent_activation="sigmoid", activation="relu", trainable=False),
        lambda: L.Bidirectional(L.LSTM(3, return_sequences=True), merge_mode="ave"),
        lambda: L.Bidirectional(L.GRU(3, go_backwards=True), merge_mode=None),
        lambda: L.Bidirectional(L.SimpleRNN(3), merge_mode="mul"),
    ]
    return fan((4, 3), layers)


@case
def cells():
    layers = [
        lambda: L.RNN(L.LSTMCell(3)),
        lambda: L.RNN([L.GRUCell(3), L.GRUCell(3), L.SimpleRNNCell(2)], return_sequences=True),
    ]
    return fan((4, 3), layers)


@case
def seq2seq():
    source, target = L.Input((None, 3)), L.Input((None, 2))
    _, h, c = L.LSTM(3, return_state=True)(source)
    decoded = L.LSTM(3, return_sequences=True)(target, initial_state=[h, c])
    return Model([source, target], L.Dense(2)(L.GRU(3)(decoded, initial_state=h)))


@case
def two_way_states():
    source, target = L.Input((4, 3)), L.Input((5, 2))
    states = L.Bidirectional(L.LSTM(3, return_state=True))(source)[1:]
    return Model([source, target], L.Bidirectional(L.LSTM(3))(target, initial_state=states))


@case
def stateful():
    model = Sequential([L.LSTM(3, stateful=True, batch_input_shape=(ROWS, 4, 2)), L.Dense(2)])
    return {"single": model, "saved": model}


@case
def merges():
    a, b, row = L.Input((3, 4)), L.Input((3, 4)), L.Input((4,))
    kinds = ["Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"]
    layers = [getattr(L, kind)() for kind in kinds] + [L.Dot(2), L.Dot((1, 1), normalize=True)]
    outputs = [layer([a, b]) for layer in layers]
    outputs += [L.Multiply()([a, row]), L.Dot(-1)([row, row]), L.Dot((2, 1))([a, row])]
    return Model([a, b, row], outputs)


@case
def dot_of_images():
    a = L.Input((2, 3, 3))
    return Model(a, L.Dot(3, name="culprit")([a, L.Dense(3)(a)]))


@case
def legacy_merge():
    left = Sequential([L.Dense(3, input_dim=3), L.BatchNormalization()])
    right = Sequential([L.Dense(3, input_dim=3, trainable=False)])
    return Sequential([L.Merge([left, right], mode="sum"), L.Dense(2)])


@case
def attention():
    query, value = L.Input((4, 3)), L.Input((4, 3))
    layers = [L.Attention(), L.Attention(use_scale=True, causal=True), L.AdditiveAttention()]
    return Model([query, value], [layer([query, value]) for layer in layers])


@case
def tensorflow_ops():
    a = L.Input((3, 4))
    b = L.Dense(4)(a)
    outputs = [
        (a + b) * 0.5 - 1.0,
        2.0 / tf.exp(-tf.abs(b)),
        tf.reduce_mean(tf.square(b), axis=1),
        tf.concat([a, tf.nn.relu(b)], axis=-1),
        tf.reshape(b, (-1, 12)),
        tf.expand_dims(b, 1),
        tf.transpose(b, (0, 2, 1)),
        b[:, 0, 1:3],
        b[..., ::2],
    ]
    return Model(a, outputs)


@case
def added_loss():
    a = L.Input((3,))
    hidden = L.Dense(4)(a)
    model = Model(a, L.Dense(2)(hidden))
    model.add_loss(K.mean(K.square(hidden)))
    return model


@case
def float64():
    K.set_floatx("float64")
    return Sequential([L.Dense(4, input_shape=(3,)), L.Activation("tanh"), L.Dense(2)])


@case
def always_training():
    a = L.Input((3,))
    return Model(a, L.BatchNormalization(name="culprit")(L.Dense(3)(a), training=True))


def embedded(width=3):
    tokens = L.Input((6,), dtype="int32")
    return tokens, L.Embedding(7, width, mask_zero=True)(tokens)


@case
def masked_sequential():
    layers = [
        L.Embedding(7, 3, mask_zero=True, input_length=6),
        L.Bidirectional(L.LSTM(3, return_sequences=True)),
        L.TimeDistributed(L.Dense(3)),
        L.GRU(2, return_sequences=True),
    ]
    tokens = np.array([[0, 0, 1, 2, 3, 4], [1, 2, 3, 0, 0, 0], [5, 0, 6, 0, 1, 1], [1] * 6])
    return {"single": Sequential(layers), "inputs": [tokens.astype("float32")]}


@case
def masked_merges():
    (words, a), (tags, b), extra = embedded(), embedded(), L.Input((6, 3))
    merged = [L.concatenate([a, extra]), L.concatenate([a, b]), L.add([a, extra]), L.add([a, b])]
    return Model([words, tags, extra], [L.GRU(2)(x) for x in merged])


@case
def masked_average():
    tokens, x = embedded()
    steps = L.LSTM(3, return_sequences=True, go_backwards=True)(L.BatchNormalization()(x))
    return Model(tokens, [steps, L.GlobalAveragePooling1D()(L.Dense(3)(steps))])


@case
def masked_activations():
    tokens, x = embedded(6)
    kinds = ["Softmax", "LeakyReLU", "ELU", "PReLU", "ThresholdedReLU"]
    layers = [getattr(L, kind)() for kind in kinds if hasattr(L, kind)]
    layers += [
        L.Activation("hard_sigmoid"),
        L.SpatialDropout1D(0.1),
        L.Lambda(K.tanh, name="squash"),
    ]
    return Model(tokens, [L.SimpleRNN(2)(layer(x)) for layer in layers])


@case
def mask_dropped():
    tokens, x = embedded()
    outputs = [L.GlobalMaxPooling1D()(x), L.GRU(2)(L.Conv1D(3, 1)(x)), L.GRU(2)(L.ReLU()(x))]
    return Model(tokens, [*outputs, L.GRU(2)(L.Reshape((6, 3))(x)), L.Flatten()(x)])


@case
def masked_characters():
    letters = L.Input((5, 4), dtype="int32")
    x = L.TimeDistributed(L.Embedding(7, 3, mask_zero=True))(letters)
    return Model(letters, L.GRU(2)(L.TimeDistributed(L.LSTM(3))(x)))


@case
def masked_values():
    steps = np.random.randn(ROWS, 5, 2).astype("float32")
    steps[0, :2] = steps[1, 3:] = -1
    x = L.Input((5, 2))
    inner = Sequential([L.TimeDistributed(L.Dense(3), input_shape=(5, 2)), L.LSTM(2)])
    masked = L.Masking(-1)(x)
    return {"single": Model(x, [L.GRU(2)(masked), inner(masked)]), "inputs": [steps]}


@case
def masked_inside():
    tokens = L.Input((6,), dtype="int32")
    encoder = Sequential([L.Embedding(7, 3, mask_zero=True, input_length=6), L.Dense(3)])
    return Model(tokens, L.GRU(2)(encoder(tokens)))


@case
def refused_bilinear():
    if VERSION >= (2, 3) and tf.__version__.startswith("2."):
        raise NotImplementedError("TensorFlow 2 interpolates as it does today")
    layer = L.UpSampling2D(3, interpolation="bilinear", input_shape=(2, 2, 1), name="culprit")
    return Sequential([layer])
