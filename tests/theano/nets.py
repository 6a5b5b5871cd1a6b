"""nolearn nets that both test processes can import."""

import lasagne
import numpy as np
import theano
from lasagne import layers
from nolearn.lasagne import BatchIterator, NeuralNet, TrainSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpupickle import PortableNet
from tests.estimators import X, Y

SOFTMAX = {"num_units": 2, "nonlinearity": lasagne.nonlinearities.softmax}


class Portable(PortableNet, NeuralNet):
    pass


class Holder(PortableNet):
    def __init__(self, last):
        self.last = last


def specs():
    hidden = layers.DenseLayer, {"num_units": 5, "name": "hidden"}
    return [(layers.InputLayer, {"shape": (None, 4)}), hidden, (layers.DenseLayer, SOFTMAX)]


def instances():
    hidden = layers.DenseLayer(layers.InputLayer((20, 4)), 5)
    return layers.DenseLayer(layers.DropoutLayer(hidden, 0.2), **SOFTMAX)


CASES = {
    "specs": lambda: {"layers": specs()},
    "instances": lambda: {"layers": instances()},
    "label encoder": lambda: {"layers": specs(), "use_label_encoder": True},
    "shared rate": lambda: {
        "layers": specs(),
        "update_learning_rate": theano.shared(np.float32(0.1)),
    },
}


def labels(case):
    return np.array(["no", "yes"])[Y] if case == "label encoder" else Y.astype("int32")


def unfitted(case, cls=Portable):
    np.random.seed(0)
    options = {"update_learning_rate": 0.1, "update_momentum": 0.9, **CASES[case]()}
    batches = {f"batch_iterator_{use}": BatchIterator(20) for use in ("train", "test")}
    net = cls(**options, **batches, max_epochs=2, train_split=TrainSplit(0))
    return make_pipeline(StandardScaler(), net)


def fitted(case, cls=Portable):
    return unfitted(case, cls).fit(X, labels(case))


def future(pipeline, case):
    """Predictions now and after two more epochs, which need the momentum; and the history."""
    now = pipeline.predict_proba(X), pipeline.predict(X)
    pipeline.fit(X, labels(case))
    return (
        *now,
        pipeline.predict_proba(X),
        [row["train_loss"] for row in pipeline[-1].train_history_],
    )


def deep(count):
    last = layers.DenseLayer(layers.InputLayer((None, 4)), 4)
    for _ in range(count):
        last = layers.NonlinearityLayer(last, None)
    return layers.DenseLayer(last, **SOFTMAX)


def output(last, x):
    """Layer by layer, since Lasagne's and Theano's own ways through a deep graph are slow."""
    value = theano.tensor.constant(x)
    for layer in layers.get_all_layers(last)[1:]:
        value = layer.get_output_for(value, deterministic=True)
    return theano.function([], value, mode=theano.Mode("py", None))()
