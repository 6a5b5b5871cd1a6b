"""Files that the libraries of 2016 wrote."""

import hashlib
import json
import pickle
from contextlib import nullcontext

import lasagne
import numpy as np
import pytest
import theano

import gpupickle
from gpupickle.objects.arrays import named_arrays
from tests.support.workers import REAL_CORPUS, ROOT, needs_corpus
from tests.theano import nets

DATA = ROOT / "tests" / "data" / "theano-chainer"
FILES = [entry["file"] for entry in json.loads((DATA / "manifest.json").read_text())]


def recorded(file):
    return np.load(DATA / f"{file.partition('/')[0].removesuffix('.pkl')}.npz")


def reopened(file, tmp_path):
    """The file, then as `convert` and as `dump` rewrite it."""
    yield gpupickle.load(DATA / file)
    gpupickle.convert(DATA / file, tmp_path / "converted.pkl")
    yield gpupickle.load(tmp_path / "converted.pkl")
    yield pickle.loads(gpupickle.dumps(gpupickle.load(DATA / file)))


@pytest.mark.parametrize("file", [file for file in FILES if file.startswith("lasagne")])
def test_lasagne_graphs_predict(file, tmp_path):
    for last in reopened(file, tmp_path):
        np.testing.assert_allclose(
            nets.output(last, recorded(file)["x"]), recorded(file)["y"], atol=1e-5
        )
    assert gpupickle.weights(last).keys() <= gpupickle.weights(DATA / file).keys()


def test_a_graph_trains_with_the_random_stream_that_it_had_on_the_gpu():
    last, x = gpupickle.load(DATA / "lasagne_mlp.pkl"), recorded("lasagne_mlp")["x"]
    state, update = last.input_layer._srng.state_updates[0][:2]
    sample = theano.function(
        [], update.owner.outputs[1], updates=[(state, update)], on_unused_input="ignore"
    )
    assert 0 <= sample().min() < sample().max() <= 1

    loss = lasagne.layers.get_output(last, x)[:, 0].mean()
    updates = lasagne.updates.sgd(loss, lasagne.layers.get_all_params(last), 0.5)
    step = theano.function([], loss, updates=updates)
    losses = [step() for _ in range(20)]
    assert losses[-1] < losses[0] / 2


def test_shared_variables_make_a_graph():
    w0, b0, w1, b1 = gpupickle.load(DATA / "theano_shared_list.pkl")
    truth, nnet = recorded("theano_shared_list"), theano.tensor.nnet
    hidden = nnet.relu(theano.dot(truth["x"], w0) + b0)
    np.testing.assert_allclose(nnet.softmax(hidden.dot(w1) + b1).eval(), truth["y"], atol=1e-6)


@pytest.mark.parametrize("file", [file for file in FILES if file.startswith("nolearn")])
def test_nolearn_nets_predict_and_go_on_training(file, tmp_path):
    truth = recorded(file)
    for model in reopened(file, tmp_path):
        np.testing.assert_allclose(model.predict_proba(truth["x"]), truth["y"], atol=1e-5)
        net = model[-1] if "pipeline" in file else model
        net.max_epochs = 2
        model.fit(truth["x_train"], truth["labels_train"])
        assert len(net.train_history_) == 10
        assert net.train_history_[-1]["train_loss"] < net.train_history_[0]["train_loss"]


class Script:
    """For the classes that the authors' scripts had."""


@needs_corpus
@pytest.mark.parametrize("name", ["main_class", "win64_longs"])
def test_the_tutorials_classifier_predicts_through_its_stored_graph(name):
    model = gpupickle.load(REAL_CORPUS / f"theano-logreg_{name}.pkl", missing="stub")
    inputs = [
        v for v in theano.gof.graph.inputs([model.y_pred]) if type(v).__name__ == "TensorVariable"
    ]
    weight, bias = model.W.get_value(), model.b.get_value()
    x = np.random.default_rng(0).random((20, len(weight)), "float32")
    assert (
        theano.function(inputs, model.y_pred)(x).tolist() == (x @ weight + bias).argmax(1).tolist()
    )


@needs_corpus
def test_a_function_that_was_compiled_for_a_gpu_runs():
    path = REAL_CORPUS / "theano-lasagne_compiled_classifier.save"
    model = gpupickle.load(path, rename={"__main__.softmax_classifier": Script})
    shape = lasagne.layers.get_all_layers(model.output_layer)[0].shape[1:]
    x, labels = np.random.default_rng(0).random((5, *shape), "float32"), np.zeros(5, "int32")
    loss, _, probabilities = model.test_func(x, labels)
    np.testing.assert_allclose(probabilities, nets.output(model.output_layer, x), atol=1e-5)
    model.train_func(x, labels, 0.01)
    assert model.test_func(x, labels)[0] < loss


@needs_corpus
def test_a_function_of_cudnn_ops_says_that_it_has_no_cpu_form():
    with pytest.raises(gpupickle.MissingCodeError, match=r"GpuDnnPool.*no CPU form"):
        gpupickle.load(REAL_CORPUS / "theano-compiled_cudnn_pool_function.pkl")


WITH_GPU_OPS = {
    "theano-compiled_cudnn_pool_function.pkl",
    "theano-lasagne_compiled_classifier.save",
}


@needs_corpus
@pytest.mark.filterwarnings("error::gpupickle.GPUPickleWarning")
@pytest.mark.parametrize("path", sorted(REAL_CORPUS.glob("[tg][hp]*")), ids=lambda path: path.name)
def test_every_real_file_loads_into_this_theano(path):
    stubbed = pytest.warns(gpupickle.GPUPickleWarning, match="a stub takes the place")
    with open(path, "rb") as file, stubbed if path.name in WITH_GPU_OPS else nullcontext():
        loaded = gpupickle.load(file, missing="stub")
    here = {array.tobytes() for array in named_arrays(loaded).values()}
    entry = next(
        e for e in json.loads((REAL_CORPUS / "manifest.json").read_text()) if e["file"] == path.name
    )
    found = {hashlib.sha256(data).hexdigest() for data in here}
    assert entry["n_pickles"] > 1 or {a["sha256"] for a in entry["device_arrays"]} <= found
