"""Plain pickles run on the C unpickler where they can, and give the same object where not."""

import collections
import dataclasses
import enum
import gc
import io
import pickle
import weakref

import numpy as np
import pytest

import gpupickle
from gpupickle.imports import is_present
from gpupickle.unpickling.c_route import _RUN_CODE
from gpupickle.unpickling.loop import OpcodeLoop
from tests.support.savers import torch_saved

CALLS = []


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Word:
    text: str
    color: Color = Color.RED

    def add(self, other):
        return Word(self.text + other.text)


class Restoring:
    def __setstate__(self, state):
        CALLS.append("setstate")


class Constructed:
    def __init__(self):
        CALLS.append("init")


class ConstructsAnother:
    def __reduce__(self):
        return Constructed, ()


class Collecting(list):
    def extend(self, items):
        CALLS.append("extend")


class Finalized:
    def __del__(self):
        CALLS.append("del")


class Hashed:
    def __hash__(self):
        CALLS.append("hash")
        return 1


class Forwarding:
    def __getattr__(self, name):
        CALLS.append(name)
        raise AttributeError(name)


@pytest.fixture
def looped(monkeypatch):
    """The outermost pickles that have run on the loop."""
    runs, load = [], OpcodeLoop.load

    def counting(loop):
        if type(loop).__name__ == "CRouteLoop" and not loop.session.is_nested:
            runs.append(loop.source.name)
        return load(loop)

    monkeypatch.setattr(OpcodeLoop, "load", counting)
    return runs


@pytest.mark.parametrize("dumps", [pickle.dumps, lambda obj: pickle.dumps(obj, 2), torch_saved])
def test_a_gpu_model_beside_plain_objects_needs_no_loop(two_gpus, looped, dumps):
    from tests import configs, models

    def save():
        settings = [
            configs.Named("x", "cuda"),
            configs.Frozen("x", "cuda:1"),
            configs.namespace(device="cuda"),
        ]
        return dumps(
            [
                settings,
                collections.Counter("aab"),
                Word("a"),
                np.arange(3),
                models.trained_on_gpus(),
            ]
        )

    settings, counts, word, array, run = gpupickle.loads(two_gpus(save))
    assert not looped
    assert [each.device for each in settings] == ["cpu"] * 3
    assert counts == {"a": 2, "b": 1}
    assert word == Word("a")
    assert array.tolist() == [0, 1, 2]
    assert "__setstate__" not in vars(run[0])
    assert models.outputs(*run) == models.outputs(*models.trained())


@pytest.mark.parametrize(
    "obj",
    [
        Word,
        [Word("a"), Word],
        collections.defaultdict(Word),
        {Word: 1},
    ],
    ids=repr,
)
def test_a_class_that_is_saved_as_a_value_is_the_class_itself(obj):
    assert repr(gpupickle.loads(pickle.dumps(obj))) == repr(obj)


def test_so_is_a_class_of_torchs():
    import torch

    for cls in torch.nn.Linear, torch.device:
        assert gpupickle.loads(pickle.dumps(cls)) is cls


def with_state(obj):
    obj.x = 1
    return obj


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_state(Restoring()),
        ConstructsAnother,
        lambda: Collecting([1, 2]),
        Finalized,
        lambda: {Hashed()},
        lambda: with_state(Forwarding()),
    ],
)
def test_a_users_code_runs_as_often_as_under_pickle(looped, make):
    def calls(loads):
        CALLS.clear()
        loads(data)
        gc.collect()
        return list(CALLS)

    data = pickle.dumps([make(), Word])  # the last makes C's attempt fail late
    assert calls(gpupickle.loads) == calls(pickle.loads) != []
    assert looped


def test_a_load_keeps_nothing_alive():
    from tests import models

    data = pickle.dumps([models.MLP(), Word("a")])
    gc.disable()
    try:
        alive = list(map(weakref.ref, gpupickle.loads(data)))
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_the_file_is_left_right_after_the_pickle():
    file = io.BufferedReader(io.BytesIO(pickle.dumps(Word("a"), 2) + pickle.dumps([1]) + b"rest"))
    assert gpupickle.load(file) == Word("a")
    assert gpupickle.load(file) == [1]
    assert file.read() == b"rest"


ROWS = np.rec.fromarrays([np.float32([1, 2]), np.float32([3, 4])])


@pytest.mark.parametrize("dumps", [pickle.dumps, torch_saved])
@pytest.mark.parametrize("obj", [ROWS[0], ROWS.dtype, np.asarray(ROWS), ROWS], ids=type)
def test_a_record_keeps_its_dtype(dumps, obj):
    assert repr(gpupickle.loads(dumps(obj))) == repr(obj)


def test_a_row_can_be_written_to():
    row = gpupickle.loads(pickle.dumps(ROWS[0]))
    row["f0"] = 5
    assert row.tolist() == (5, 3)


class Kind(enum.Enum):
    UNKNOWN = None
    WORDS = (Word,)

    @classmethod
    def _missing_(cls, value):
        return cls.UNKNOWN


class AsText:
    def __reduce__(self):
        return str, (Word,)


@pytest.mark.parametrize("obj", [[Kind.WORDS, Word("a")], AsText()])
def test_a_call_is_given_the_class_itself(obj):
    assert gpupickle.loads(data := pickle.dumps(obj)) == pickle.loads(data)


@pytest.mark.parametrize("module", _RUN_CODE)
def test_the_backends_that_may_not_run_twice_are_named_as_they_are_today(module):
    assert is_present(module, "__name__")
