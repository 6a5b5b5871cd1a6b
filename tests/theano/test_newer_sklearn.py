"""Newer files on an older scikit-learn, which only this environment has."""

import pytest
import sklearn

import gpupickle
from tests.sklearn_sweep import sweep


@pytest.mark.filterwarnings("ignore")
def test_a_newer_model_is_right_or_refused():
    assert sklearn.__version__ == "1.3.2"
    verdicts = {
        case: sweep.judge("1.9.1", case, data, answers, gpupickle.loads)
        for case, (data, answers) in sweep.stored()["1.9.1"].items()
    }
    outcomes = [outcome for outcome, _ in verdicts.values()]
    assert not {case: v for case, v in verdicts.items() if v[0] not in ("right", "refused")}
    assert outcomes.count("right") > 300
