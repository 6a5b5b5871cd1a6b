"""The code that the authors of the test files would supply."""

import tensorflow as tf


def sampling(pair):
    mean, log_var = pair
    return mean + tf.exp(log_var / 2) * tf.random.normal(tf.shape(mean))


def take_columns(data, i, parts):
    width = data.shape[1] // parts
    return data[:, i * width : (i + 1) * width]


def rotate(x, i, parts):
    step = i * x.shape[1] // parts
    return tf.concat([x[:, step:], x[:, :step]], 1)


def dice(truth, guess):
    return tf.reduce_mean(truth * guess)


FUNCTIONS = {
    "sampling": sampling,
    "take_columns": take_columns,
    "rotate": rotate,
    "dice": dice,
    "unit": lambda x: tf.nn.l2_normalize(x, 1),
    "double": lambda x: x * 2.0,
    "negate": lambda x: -x,
    "squash": lambda x: tf.tanh(x),
    "twice": lambda x: x * 2.0,
    "thrice": lambda x: x * 3.0,
    "mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "scaled": lambda x, factor: tf.tanh(x) * factor,
    "gap": lambda pair: tf.abs(pair[0] - pair[1]),
    "space_to_depth_x2": lambda x: tf.nn.space_to_depth(x, 2),
}


def custom_objects(keras):
    class CustomVariationalLayer(keras.layers.Layer):
        def call(self, inputs):
            x, decoded, mean, log_var = inputs
            rebuild = keras.losses.binary_crossentropy(x, decoded) * x.shape[-1]
            divergence = tf.reduce_sum(mean**2 + tf.exp(log_var) - log_var - 1, axis=-1) / 2
            self.add_loss(tf.reduce_mean(rebuild + divergence))
            return x * 1.0

    class Attention(keras.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(4,))
            self.shift = self.add_weight(name="shift", shape=(4,), trainable=False)

        def call(self, x):
            return x * self.gain + self.shift

    class MaxoutDense(keras.layers.Layer):
        def __init__(self, output_dim, nb_feature, name, **_):
            super().__init__(name=name)
            self.sizes = nb_feature, output_dim

        def build(self, shape):
            pieces, units = self.sizes
            self.w = self.add_weight(name="W", shape=(pieces, shape[-1], units))
            self.b = self.add_weight(name="b", shape=(pieces, units))

        def call(self, x):
            return tf.reduce_max(tf.einsum("bi,pio->bpo", x, self.w) + self.b, axis=1)

    classes = [CustomVariationalLayer, Attention, MaxoutDense]
    return FUNCTIONS | {cls.__name__: cls for cls in classes}
