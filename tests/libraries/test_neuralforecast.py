"""neuralforecast, whose models make a Lightning `Trainer` of stored settings at each call."""

import pickle

import numpy as np
import pandas as pd
import pytest
from neuralforecast import NeuralForecast
from neuralforecast.models import MLP

import gpupickle

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
SERIES = pd.DataFrame({"unique_id": "a", "ds": np.arange(30), "y": np.sin(np.arange(30))})


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_a_forecaster_from_a_gpu_predicts(one_gpu, dumps):
    def as_on_a_gpu(data):
        """The simulator cannot train, so this sets what training on a GPU leaves behind."""
        moved = pickle.loads(data)
        moved.models[0].cuda().trainer_kwargs.update(accelerator="gpu", devices=-1)
        return dumps(moved)

    model = MLP(h=3, input_size=6, hidden_size=4, max_steps=2, accelerator="cpu", **QUIET)
    (forecaster := NeuralForecast([model], freq=1)).fit(SERIES)
    data = one_gpu(as_on_a_gpu, pickle.dumps(forecaster))
    with pytest.warns(gpupickle.GPUPickleWarning, match=r"trainer_kwargs\['accelerator'\]"):
        gpupickle.loads(data, redirect=False)
    assert gpupickle.loads(data).predict().equals(forecaster.predict())
