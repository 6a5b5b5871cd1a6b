"""Estimators in other tools' files."""

import pickle

from sklearn.ensemble import GradientBoostingRegressor
from sklearn.preprocessing import MinMaxScaler

import gpupickle


def test_a_current_estimator_gains_no_attribute():
    data = pickle.dumps(GradientBoostingRegressor(n_estimators=2).fit([[0], [1]], [0, 1]))
    assert vars(gpupickle.loads(data)).keys() == vars(pickle.loads(data)).keys()


def test_an_older_estimator_gains_the_options_that_it_lacks(monkeypatch, recwarn):
    scaler = MinMaxScaler().fit([[0], [2]])
    del scaler.clip
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "0.23.2")
        data = pickle.dumps(scaler)
    assert gpupickle.loads(data).transform([[1]]).tolist() == [[0.5]]
