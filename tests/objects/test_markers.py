"""A user's class is never taken for a library's because of what its attributes are called."""

import io
import pickle

import numpy as np
import pytest

import gpupickle

W = np.ones((2, 2))
pytestmark = pytest.mark.parametrize(
    "attributes",
    [
        {"_parameters": [W, W + 1]},
        {"_parameters": {"w": W}, "_buffers": {}, "_modules": {}},
        {"_all_weights": [0.5, 0.25], "w": W},
        {"param_groups": ["body", "head"], "state": "ready", "w": W},
        {"param_groups": [{"lr": 1}], "state": {}, "w": W},
        {"_persistent": True, "w": W},
        {"input_layer": 3, "w": W},
        {"train_history_": [1], "w": W},
    ],
    ids=lambda attributes: next(iter(attributes)),
)


class Net:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("dumps", [pickle.dumps, gpupickle.dumps])
@pytest.mark.parametrize("options", [{}, {"missing": "stub"}, {"safe": True, "trusted": [Net]}])
def test_it_loads_as_plain_pickle_loads_it(attributes, dumps, options):
    assert repr(vars(gpupickle.loads(dumps(Net(**attributes)), **options))) == repr(attributes)


def test_its_arrays_are_found_live_and_in_a_file(attributes):
    net = Net(**attributes)
    for source in net, io.BytesIO(pickle.dumps(net)):
        assert any(np.array_equal(array, W) for array in gpupickle.weights(source).values())
