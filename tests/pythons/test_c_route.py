"""The C route finds its leaked proxies by reference counts, which each Python keeps differently."""

import pickle

import numpy as np
import pytest

import gpupickle
from gpupickle.unpickling import c_route


class Layer:
    pass


@pytest.fixture
def loops(monkeypatch):
    """The pickles that have come to the opcode loop."""
    runs, load = [], c_route.OpcodeLoop.load
    monkeypatch.setattr(c_route.OpcodeLoop, "load", lambda loop: runs.append(loop) or load(loop))
    return runs


def test_a_class_that_is_also_saved_as_a_value_is_the_real_one():
    layer, kind = gpupickle.loads(pickle.dumps([Layer(), Layer]))
    assert type(layer) is kind is Layer


@pytest.mark.parametrize("is_tested", [True, False])
def test_only_a_tested_python_takes_it(monkeypatch, loops, is_tested):
    monkeypatch.setattr(c_route, "_IS_TESTED", is_tested)
    layer, array = gpupickle.loads(pickle.dumps([Layer(), np.ones(2)]))
    assert (type(layer), array.tolist(), bool(loops)) == (Layer, [1, 1], not is_tested)
