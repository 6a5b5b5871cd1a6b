"""implicit's own GPU classes. Their native `Matrix` is imitated: the simulator cannot serve it."""

import contextlib
import pickle

import implicit.cpu.als
import implicit.cpu.bpr
import implicit.gpu
import numpy as np
import pytest
import scipy.sparse

import gpupickle

PLAYS = scipy.sparse.random(20, 15, density=0.3, format="csr", dtype="f4", random_state=0)
KINDS = pytest.mark.parametrize(
    "kind", [implicit.cpu.als.AlternatingLeastSquares, implicit.cpu.bpr.BayesianPersonalizedRanking]
)
WAYS = pytest.mark.parametrize(
    ("dumps", "loads"),
    [
        (gpupickle.dumps, gpupickle.loads),
        (gpupickle.dumps, pickle.loads),
        (pickle.dumps, gpupickle.loads),
    ],
)


class Matrix:
    def __init__(self, values):
        self.to_numpy = values.copy


@contextlib.contextmanager
def with_gpu():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HAS_CUDA": True, "HAS_RMM": True, "Matrix": Matrix}.items():
            patch.setattr(implicit.gpu, name, value, raising=False)
        yield


def fitted(kind):
    model = kind(factors=4, iterations=3, random_state=0, num_threads=1)
    model.fit(PLAYS, show_progress=False)
    return model


def advice(model, **options):
    return [each.tolist() for each in model.recommend(3, PLAYS[3], N=5, **options)]


@KINDS
@WAYS
def test_a_gpu_model_recommends_on_the_cpu(kind, dumps, loads):
    model = fitted(kind)
    with with_gpu():
        data = dumps(model.to_gpu())
    loaded = loads(data)
    assert type(loaded) is kind
    assert advice(loaded) == advice(model)
    loaded.fit(PLAYS, show_progress=False)


@WAYS
def test_the_gpus_cached_products_are_not_used(dumps, loads):
    model = fitted(implicit.cpu.als.AlternatingLeastSquares)
    with with_gpu():
        on_gpu = model.to_gpu()
        on_gpu._YtY = Matrix(model.YtY + model.regularization * np.eye(4, dtype="f4"))
        data = dumps(on_gpu)
    assert advice(loads(data), recalculate_user=True) == advice(model, recalculate_user=True)


@KINDS
@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_it_stays_on_a_gpu_unless_the_cpu_is_asked_for(kind, dumps):
    with with_gpu():
        on_gpu = fitted(kind).to_gpu()
        assert type(gpupickle.loads(dumps(on_gpu))) is type(on_gpu)
        assert type(gpupickle.loads(dumps(on_gpu), device="cpu")) is kind
