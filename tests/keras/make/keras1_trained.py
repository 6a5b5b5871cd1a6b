"""Trained models of Keras 1.2, in towers that were made by hand."""

from training import finish
from writer import CASES, L, Model, Sequential, by_hand


def towers_case(build):
    def run(stem):
        template = build()
        finish(stem, by_hand(template), template)

    CASES[build.__name__] = run


@towers_case
def mlp():
    return Sequential(
        [
            L.Dense(8, activation="relu", input_dim=5),
            L.Dropout(0.2),
            L.Dense(3),
            L.Activation("softmax"),
        ]
    )


@towers_case
def conv_bn_frozen():
    image = L.Input((8, 8, 2))
    x = L.BatchNormalization(momentum=0.8)(L.Convolution2D(4, 3, 3, border_mode="same")(image))
    x = L.Convolution2D(4, 3, 3, activation="relu", trainable=False)(x)
    return Model(input=image, output=L.Dense(3)(L.Flatten()(L.MaxPooling2D()(x))))


@towers_case
def lstm():
    return Sequential([L.LSTM(3, input_shape=(5, 2)), L.Dense(2)])
