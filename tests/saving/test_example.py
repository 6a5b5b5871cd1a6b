"""`dump(example=...)`: what is stored, where, and that the model is none the worse."""

import collections
import dataclasses
import io
import itertools
import pickle
import random
import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch import nn

import gpupickle
from gpupickle import Example
from gpupickle.files.source import Source
from gpupickle.format.reader import Reader
from gpupickle.inspecting.api import stored_example
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.replay.outputs import flatten
from gpupickle.saving.example import record
from tests import models
from tests.estimators import Ridge, X, Y
from tests.frames import every_kind


def example_in(data):
    return stored_example(Checkpoint(Source.of(data)))


def recorded(obj, example):
    return example_in(gpupickle.dumps(obj, example=example)).outputs


class Echo:
    def predict(self, *args, **kwargs):
        return args[0] if args else kwargs


class Restless(nn.Module):
    """Changes all that it can when it is called."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
        self.layers[2].eval()
        self.register_buffer("calls", torch.zeros(()))
        self.seen, self.total = [], np.zeros(1)
        self.own = random.Random(1), np.random.default_rng(1), torch.Generator()

    def forward(self, x):
        assert not torch.is_grad_enabled()
        assert not any(module.training for module in self.modules())
        self.calls += 1
        self.total += 1
        self.seen.append(x)
        self.cache = x.add_(1)
        own = self.own[0].random(), self.own[1].random(), torch.rand(1, generator=self.own[2])
        return self.layers(x), own, random.random(), np.random.rand(), torch.rand(1)


def test_the_call_is_predict_or_the_object_or_a_path():
    ridge, net = Ridge().fit(X, Y), models.MLP()
    assert recorded(ridge, X) == flatten(ridge.predict(X))
    assert recorded(net, models.FEATURES) == flatten(net(models.FEATURES))
    deep = Example("all.0.layers.0", models.FEATURES)
    assert recorded({"all": [net]}, deep) == flatten(net.layers[0](models.FEATURES))
    assert recorded(Echo(), Example("predict", method="a")) == {"output['method']": "'a'"}


def test_the_model_and_its_input_are_left_as_they_were():
    model, x = Restless(), torch.zeros(3, 4)
    before = gpupickle.dumps(model)
    data = gpupickle.dumps(model, example=x)
    assert gpupickle.dumps(model) == before
    assert [module.training for module in model.layers] == [True, True, False]
    assert not x.any()
    assert gpupickle.loads(data).seen == []
    assert gpupickle.loads(data).calls == 0


class Meddler(nn.Module):
    """Does `deed` to itself when it is asked to predict."""

    def __init__(self, deed):
        super().__init__()
        self.deed = deed
        self.line, self.rnn = nn.Linear(4, 4), nn.LSTM(2, 2)
        self.register_buffer("links", torch.eye(3).to_sparse())
        self.rows = torch.eye(3).to_sparse_csr()
        self.counts, self.raw = torch.zeros(3, dtype=torch.bfloat16), bytearray(2)
        self.boxes, self.frame = np.array([{"calls": 0}, None]), pd.DataFrame({"a": [1.0]})

    def predict(self, x):
        DEEDS[self.deed](self)
        return x


def backward(model):
    with torch.enable_grad():
        model.line(torch.ones(4)).sum().backward()


DEEDS = {
    "half": lambda model: model.half(),
    "to the meta device": lambda model: model.line.to("meta"),
    "backward": backward,
    "zero_grad": lambda model: model.zero_grad(set_to_none=False),
    "freeze": lambda model: model.requires_grad_(False),
    "new data": lambda model: setattr(model.line.weight, "data", torch.zeros(2)),
    "write through data": lambda model: model.line.weight.data.mul_(2),
    "write through NumPy": lambda model: model.line.bias.detach().numpy().fill(7),
    "transpose": lambda model: model.line.weight.t_(),
    "resize": lambda model: model.counts.resize_(1000).fill_(1),
    "free": lambda model: model.counts.untyped_storage().resize_(0),
    "sparse": lambda model: (model.links.mul_(2), model.rows.values().add_(1)),
    "parametrize": lambda model: nn.utils.parametrizations.weight_norm(model.line),
    "a frame": lambda model: (model.frame.insert(0, "b", 2), model.frame.pop("a")),
    "bytes": lambda model: model.raw.extend(b"more"),
    "objects": lambda model: (model.boxes[0].update(calls=1), model.boxes.fill(0)),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("deed", DEEDS)
def test_nothing_that_the_call_does_to_a_model_stays(deed):
    backward(model := Meddler(deed))
    weight, gradient = model.line.weight, model.line.weight.grad
    before, address = gpupickle.dumps(model), weight.data_ptr()
    data = gpupickle.dumps(model, example=1)
    assert gpupickle.dumps(model) == before
    assert gpupickle.loads(data).line.weight.equal(weight)
    assert model.line.weight is weight and weight.data_ptr() == address
    assert weight.grad is gradient and gradient.tolist() == [[1] * 4] * 4
    backward(model)
    assert weight.grad.tolist() == [[2] * 4] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_modules_tensors_and_a_closures_variables_are_put_back():
    def predict(x):
        nonlocal calls
        calls += 1
        return table(x)

    calls, table = 0, torch.jit.script(nn.Embedding(3, 16, max_norm=0.1))
    before = table.weight.clone()
    record(predict, torch.arange(3), gpupickle.dumps)
    assert calls == 0
    assert table.weight.equal(before)


class Large:
    def __init__(self):
        self.table = nn.Embedding(1, 128, max_norm=1.0)
        self.table.weight = nn.Parameter(torch.ones(300_000, 128))
        self.history = np.zeros((3, 1 << 20))

    def predict(self, rows):
        self.history[:, -1] = 1
        return self.table(rows)


def test_large_arrays_are_put_back_too_with_little_memory(tmp_path):
    model = Large()
    gpupickle.dumps(Echo(), example=1)  # so that the imports are done
    tracemalloc.start()
    gpupickle.dump(model, tmp_path / "model", example=torch.tensor([0, 299_999]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 24 << 20
    for each in model, gpupickle.load(tmp_path / "model"):
        assert each.table.weight.min() == 1
        assert not each.history.any()


def test_without_room_to_keep_the_arrays_the_call_is_not_made(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(gpupickle.SaveError, match="set TMPDIR"):
        gpupickle.dumps(model := Large(), example=torch.tensor([0]))
    assert not model.history.any()


def test_a_model_that_moves_itself_off_the_gpu_is_moved_back(one_gpu):
    def save():
        import cupy

        def predict(x):
            model.bias.copy_(torch.zeros(4))
            table.set(np.zeros(table.shape))
            return model.cpu()(x)

        model, table = nn.Linear(4, 4).cuda(), cupy.asarray(np.ones((2, 1 << 17)))
        before = gpupickle.dumps([model, table])
        record(predict, torch.ones(4), gpupickle.dumps)
        return gpupickle.dumps([model, table]) == before

    assert one_gpu(save)


def test_a_mapping_is_the_input_or_else_the_keywords():
    batch = collections.UserDict(input=models.FEATURES)  # as a tokenizer's output is
    line = nn.DataParallel(models.MLP().layers)
    assert recorded(line, batch) == flatten(line(models.FEATURES))
    assert recorded(Echo(), {"a": 1}) == flatten({"a": 1})
    with pytest.raises(gpupickle.SaveError, match=r"as keywords: .*'colour'.*gpupickle.Example"):
        recorded(line, {"colour": 1})


def test_the_generators_are_seeded_and_then_put_back():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed(number):
        for function in random.seed, np.random.seed, torch.manual_seed:
            function(number)

    model, outputs = Restless(), []
    for number in 1, 2:
        seed(number)
        expected = draws()
        seed(number)
        outputs.append(recorded(model, torch.zeros(3, 4)))
        assert draws() == expected
    assert outputs[0] == outputs[1]


def test_a_gpus_generator_is_put_back_and_its_arrays_are_stored_as_data(one_gpu):
    def save():
        import cupy

        torch.cuda.init()
        torch.cuda.manual_seed(7)
        arrays = [torch.ones(2).cuda(), cupy.asarray(np.ones(2, "f4")), torch.device("cuda")]
        return recorded(Echo(), arrays), torch.cuda.initial_seed()

    outputs, seed = one_gpu(save)
    assert outputs == flatten([torch.ones(2), np.ones(2, "f4"), torch.device("cpu")])
    assert seed == 7


def test_a_call_that_fails_replaces_nothing(tmp_path):
    (path := tmp_path / "model.pkl").write_bytes(b"old")
    model = models.MLP()
    with pytest.raises(
        gpupickle.SaveError, match=r"call of __call__ failed: RuntimeError"
    ) as caught:
        gpupickle.dump(model, path, example=torch.ones(1, 9))
    assert type(caught.value.__cause__) is RuntimeError
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
    assert model.training


@pytest.mark.parametrize(
    ("obj", "example", "message"),
    [
        (Echo(), Example("predcit"), "no attribute 'predcit'"),
        (Echo(), (n for n in ()), "arguments cannot be stored"),
        (Echo(), object(), "no values to compare"),
        (itertools.count, 0, "goes on for more than"),
        (nn.LazyLinear(2), torch.ones(1, 2), "call it once first"),
    ],
)
def test_an_example_that_cannot_serve_says_why(obj, example, message):
    with pytest.raises(gpupickle.SaveError, match=message):
        gpupickle.dumps(obj, example=example)


def test_an_example_begins_with_a_method():
    with pytest.raises(gpupickle.GPUPickleError, match="name of a method"):
        Example(np.ones(2))


@dataclasses.dataclass
class Result:
    score: float


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.tensor([n]).bfloat16(),
        lambda n: torch.tensor([[n, 0]]).to_sparse(),
        lambda n: scipy.sparse.coo_matrix([[n, 0]]),
        lambda n: np.array([str(n)]),
        lambda n: np.array([(n, 0)], "i1,f4"),
        lambda n: np.array([n], "M8[D]"),
        lambda n: np.ma.masked_equal([1, 2], n),
        lambda n: pd.DataFrame([[0, n]], columns=["a", "a"]),
        lambda n: pd.DataFrame({"a": [0]}, index=[f"row {n}"]),
        lambda n: pd.Series([pd.Timestamp(n, tz="UTC"), None]),
        lambda n: {"a": [Pair(None, Result(n)), {n}]},
        lambda n: (f"word {n}" for _ in range(2)),
        lambda n: [n == 1, b"a", 10**30],
        lambda n: [[]] * n,
        lambda n: torch.distributions.Normal(n, 1),
    ],
)
def test_every_kind_of_output_is_told_from_another(make):
    assert flatten(make(1)) == flatten(make(1))
    assert flatten(make(1)) != flatten(make(2))


def test_frames_of_every_kind_are_recorded():
    assert recorded(Echo(), every_kind()) == flatten(every_kind())


def test_the_file_is_a_plain_pickle_of_the_model_alone(no_gpupickle):
    data = gpupickle.dumps(models.MLP().layers, example=models.FEATURES)
    assert no_gpupickle(lambda: type(pickle.loads(data))) is nn.Sequential
    assert type(gpupickle.loads(data, safe=True)) is nn.Sequential
    assert gpupickle.weights(io.BytesIO(data)).keys() == models.MLP().layers.state_dict().keys()


def test_an_example_adds_only_what_any_reader_of_format_1_discards():
    bare = Reader(Source.of(gpupickle.dumps(models.MLP())))
    full = Reader(Source.of(gpupickle.dumps(models.MLP(), example=models.FEATURES)))
    assert full.header.version == 1
    assert full.header.flags == 0
    assert full.index.encode() == bare.index.encode()
    assert full.finish(compare_table=True) == bare.finish()
    assert bare.example is None


def test_the_example_is_under_the_checksums():
    data = gpupickle.dumps(Echo(), example="a sample").replace(b"a sample", b"a simple")
    for read in gpupickle.load, gpupickle.verify, gpupickle.check:
        with pytest.raises(gpupickle.DamagedFileError):
            read(io.BytesIO(data))


def test_convert_keeps_the_example_and_the_versions(no_frameworks, tmp_path):
    gpupickle.dump(models.MLP(), old := tmp_path / "old", example=models.FEATURES, compress="gzip")
    no_frameworks(gpupickle.convert, old, new := tmp_path / "new.pkl")
    assert example_in(new.read_bytes()).outputs == flatten(models.MLP()(models.FEATURES))
    assert example_in(new.read_bytes()) == example_in(old.read_bytes())
    assert gpupickle.inspect(new)["writer"] == gpupickle.inspect(old)["writer"]


@pytest.mark.parametrize("answer", [None, [], np.full(3, np.nan), {"loss": float("nan")}])
def test_an_example_that_gives_no_answer_gets_a_warning(answer):
    with pytest.warns(gpupickle.GPUPickleWarning, match="only NaN or nothing"):
        gpupickle.dumps({"key": answer}, example=Example("__getitem__", "key"))
