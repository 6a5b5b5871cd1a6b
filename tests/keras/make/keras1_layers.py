"""The stock layers of Keras 1.2."""

from keras.constraints import maxnorm, nonneg
from keras.optimizers import SGD
from keras.regularizers import activity_l1, l2
from writer import K, L, Model, Sequential, case, tf


def fan(shape, layers, dtype="float32"):
    """One input, and one output for each layer."""
    x = L.Input(shape, dtype=dtype)
    return Model(x, [layer(x) for layer in layers])


@case
def core():
    penalised = L.Dense(
        3, W_regularizer=l2(0.1), activity_regularizer=activity_l1(0.1), W_constraint=maxnorm(2)
    )
    activations = ["softplus", "softsign", "hard_sigmoid", "sigmoid", "softmax"]
    layers = [L.Activation(name) for name in activations] + [
        penalised,
        L.Dense(3, bias=False, activation="hard_sigmoid", init="he_normal"),
        L.Dense(2, b_constraint=nonneg()),
        L.MaxoutDense(3, nb_feature=2),
        L.RepeatVector(2),
        L.Reshape((2, 3)),
        L.LeakyReLU(0.1),
        L.PReLU(),
        L.ELU(0.7),
        L.ThresholdedReLU(0.4),
        L.GaussianNoise(0.5),
        L.GaussianDropout(0.2),
    ]
    settings = {"optimizer": SGD(0.03, 0.8, 0.01, True), "loss": "mae", "metrics": ["mse"]}
    return {"single": fan((6,), layers), "settings": settings}


@case
def conv1d():
    layers = [
        L.Convolution1D(3, 2, subsample_length=2, border_mode="same"),
        L.AtrousConvolution1D(3, 2, atrous_rate=2),
        L.MaxPooling1D(3, stride=2),
        L.AveragePooling1D(2, border_mode="same"),
        L.GlobalMaxPooling1D(),
        L.GlobalAveragePooling1D(),
        L.UpSampling1D(3),
        L.ZeroPadding1D(2),
        L.ZeroPadding1D((1, 2)),
        L.Cropping1D((1, 2)),
        L.SpatialDropout1D(0.2),
        L.Permute((2, 1)),
        L.TimeDistributedDense(2),
        L.TimeDistributed(L.Dense(2)),
        L.BatchNormalization(axis=1),
    ]
    return fan((7, 3), layers)


def images(order):
    options = {"dim_ordering": order}
    return [
        L.Convolution2D(4, 2, 3, subsample=(2, 1), border_mode="same", **options),
        L.AtrousConvolution2D(4, 2, 2, atrous_rate=(2, 2), **options),
        L.SeparableConvolution2D(6, 2, 2, depth_multiplier=2, **options),
        L.MaxPooling2D((2, 3), **options),
        L.AveragePooling2D((3, 3), strides=(2, 2), border_mode="same", **options),
        L.GlobalAveragePooling2D(**options),
        L.UpSampling2D((2, 3), **options),
        L.ZeroPadding2D((1, 2), **options),
        L.ZeroPadding2D((0, 1, 2, 3), **options),
        L.ZeroPadding2D({"top_pad": 1, "right_pad": 2}, **options),
        L.Cropping2D(((1, 1), (2, 1)), **options),
        L.SpatialDropout2D(0.2, **options),
        L.PReLU(shared_axes=[1, 2]),
        L.Flatten(),
    ]


@case
def conv2d():
    return fan((6, 7, 3), images("tf"))


@case
def local():
    x = L.Input((6, 7, 3))
    rows = L.LocallyConnected1D(2, 3)(L.Reshape((42, 3))(x))
    return Model(x, [L.LocallyConnected2D(2, 3, 2)(x), rows])


@case
def channels_first():
    layers = images("th")
    del layers[2]  # Keras 1 itself cannot run it
    return fan((3, 6, 7), layers)


@case
def deconvolution():
    shape = (None, 6, 6, 2)
    layer = L.Deconvolution2D(2, 3, 3, shape, subsample=(2, 2), border_mode="same")
    return fan((3, 3, 4), [layer])


@case
def conv3d():
    layers = [
        L.Convolution3D(2, 2, 1, 3),
        L.MaxPooling3D(),
        L.AveragePooling3D(),
        L.GlobalMaxPooling3D(),
        L.UpSampling3D((1, 2, 1)),
        L.ZeroPadding3D((1, 0, 2)),
        L.Cropping3D(),
        L.ConvLSTM2D(2, 3, 3, border_mode="same", return_sequences=True),
    ]
    return fan((4, 4, 4, 2), layers)


@case
def recurrent():
    layers = [
        L.SimpleRNN(3, return_sequences=True),
        L.GRU(3, dropout_W=0.1, dropout_U=0.1),
        L.GRU(3, consume_less="gpu", go_backwards=True),
        L.LSTM(3, consume_less="gpu", inner_activation="sigmoid"),
        L.LSTM(3, consume_less="mem", trainable=False),
        L.Bidirectional(L.LSTM(3, return_sequences=True), merge_mode="sum"),
        L.Bidirectional(L.GRU(3)),
    ]
    return fan((4, 3), layers)


@case
def masked():
    tokens = L.Input((6,), dtype="int32")
    x = L.Embedding(7, 3, mask_zero=True, dropout=0.1)(tokens)
    x = L.Bidirectional(L.GRU(3, return_sequences=True))(x)
    return Model(tokens, [x, L.LSTM(2)(L.TimeDistributed(L.Dense(3))(x))])


@case
def merges():
    a, b = L.Input((4,)), L.Input((4,))
    modes = ["sum", "mul", "ave", "max", "concat", "dot", "cos"]
    return Model([a, b], [L.merge([a, b], mode=mode) for mode in modes])


def branches():
    left = Sequential([L.Dense(3, input_dim=3), L.BatchNormalization()])
    right = Sequential([L.Dense(3, input_dim=3, trainable=False)])
    return Sequential([L.Merge([left, right], mode="concat"), L.Dense(2)])


@case
def merged_branches():
    return branches()


@case
def merged_branches_alone():
    model = branches()
    return {"single": model, "saved": model}


@case
def frozen_inside():
    inner = Sequential([L.Dense(4, input_dim=4), L.BatchNormalization(), L.Dense(4)])
    inner.trainable = False
    x = L.Input((4,))
    return Model(x, L.Dense(4)(inner(x)))


@case
def weights_only():
    model = Sequential([L.Dense(4, input_dim=4, trainable=False), L.Dense(4), L.Dense(4)])
    return {"single": model, "architecture": model}


def scaled(x, factor):
    return tf.tanh(x) * factor


@case
def lambdas():
    x = L.Input((4,))
    first = L.Lambda(scaled, arguments={"factor": 3.0})(L.Dense(4)(x))
    gap = L.merge(
        [first, x], mode=lambda pair: K.abs(pair[0] - pair[1]), output_shape=(4,), name="gap"
    )
    return Model(x, gap)


@case
def refused_batch_statistics():
    return Sequential([L.BatchNormalization(mode=2, input_shape=(3,), name="culprit")])
