"""A booster that was set to a GPU predicts, and can be fitted again, where there is none.

Each is fitted on the CPU, and then given the settings.
"""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.base import clone
from xgboost import XGBClassifier

import gpupickle
from gpupickle.registry import library_named
from tests.support.workers import CORPUS, needs_corpus

DATA = Path(__file__).parents[1] / "data" / "rapids"
X = np.random.RandomState(0).randn(200, 4).astype("f4")
Y = (X[:, 0] + X[:, 1] ** 2 > 1.2).astype(int)


def xgboost(**settings):
    model = XGBClassifier(n_estimators=3, n_jobs=1).fit(X, Y)
    vars(model).update(settings)
    return model


def lightgbm():
    model = LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(X, Y)
    model.booster_.params["device"] = "gpu"
    return model.set_params(device="gpu", gpu_device_id=0)


def catboost():
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostClassifier(iterations=3, **options).fit(X, Y)
    model._init_params.update(task_type="GPU", devices="0", bootstrap_type="Poisson")
    return model


def converted(model, tmp_path):
    gpupickle.convert(io.BytesIO(pickle.dumps(model)), tmp_path / "new.pkl")
    return pickle.loads((tmp_path / "new.pkl").read_bytes())


ROUTES = {
    "pickle's file": lambda model, _: gpupickle.loads(pickle.dumps(model)),
    "our file": lambda model, _: gpupickle.loads(gpupickle.dumps(model)),
    "our file, by pickle": lambda model, _: pickle.loads(gpupickle.dumps(model)),
    "convert": converted,
}
MODELS = {
    "xgboost": (lambda: xgboost(device="cuda:1"), {"device": "cpu"}),
    "old xgboost": (
        lambda: xgboost(tree_method="gpu_hist", kwargs={"predictor": "gpu_predictor", "gpu_id": 0}),
        {"tree_method": "hist", "predictor": None, "gpu_id": None},
    ),
    "lightgbm": (lightgbm, {"device": "cpu", "gpu_device_id": -1}),
    "catboost": (catboost, {"task_type": "CPU"}),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MODELS)
def test_the_settings_follow_to_the_cpu(name, route, tmp_path):
    make, settings = MODELS[name]
    before = (model := make()).get_params()
    found = ROUTES[route](model, tmp_path)
    assert found.get_params().items() >= settings.items()
    assert repr(model.get_params()) == repr(before)
    np.testing.assert_array_equal(found.predict_proba(X), model.predict_proba(X))
    assert clone(found).fit(X, Y).score(X, Y) > 0.6
    assert found.fit(X, Y).score(X, Y) > 0.6


@pytest.mark.filterwarnings("ignore:it was saved with .* is unproven")
def test_the_settings_that_a_release_stored_follow_to_the_cpu():
    models, answers = gpupickle.load(DATA.parent / "golden" / "0.3.0" / "boosters.pkl.xz")
    for name, model in models.items():
        assert model.get_params().items() >= MODELS[name][1].items()
        np.testing.assert_allclose(model.predict_proba(X), answers[name], 1e-6)


@pytest.mark.parametrize("route", ["pickle's file", "our file, by pickle"])
def test_catboost_is_fitted_again_whichever_options_of_the_gpu_it_had(route, tmp_path):
    (model := catboost())._init_params.update(
        data_partition="DocParallel",
        grow_policy="Region",
        leaf_estimation_backtracking="Armijo",
        ctr_history_unit="Group",
        fixed_binary_splits=[0],
        simple_ctr=["Borders", "FeatureFreq"],
        combinations_ctr=["Borders:CtrBorderType=Median"],
    )
    found = ROUTES[route](model, tmp_path)
    assert clone(found).fit(X, Y).score(X, Y) > 0.6
    assert found.fit(X, Y).score(X, Y) > 0.6


@pytest.mark.filterwarnings("ignore:device=.* moved nothing")
@pytest.mark.parametrize("dumps", [pickle.dumps, gpupickle.dumps])
def test_the_settings_stay_where_the_library_has_the_gpu(dumps, monkeypatch):
    for package in "xgboost", "lightgbm", "catboost":
        monkeypatch.setattr(library_named(package), "_count", lambda: 2)
    data = dumps([xgboost(device="cuda:1"), lightgbm(), catboost()])

    def devices(**options):
        first, second, third = gpupickle.loads(data, **options)
        return first.device, second.booster_.params["device"], third.get_param("task_type")

    assert devices() == ("cuda:1", "gpu", "GPU")
    assert devices(device="cuda:0") == ("cuda:0", "gpu", "GPU")
    assert devices(device="cpu") == ("cpu", "cpu", "CPU")


@pytest.mark.filterwarnings("ignore:.*WARNING")
def test_a_model_of_xgboost_1_with_the_settings_of_a_gpu_gives_its_answers():
    model = gpupickle.load(DATA / "xgboost-1.7.6.pkl")
    np.testing.assert_allclose(model.predict_proba(X), np.load(DATA / "xgboost-1.7.6.npy"), 1e-6)


@needs_corpus
@pytest.mark.filterwarnings("ignore:.*WARNING")
def test_a_real_model_from_a_gpu_is_fitted_again():
    model = gpupickle.load(CORPUS / "more" / "xgb_gpu_hist.pkl")
    config = json.loads(model.get_booster().save_config())
    assert config["learner"]["generic_param"]["device"] == "cpu"
    assert clone(model).set_params(n_estimators=3, n_jobs=1).fit(X, Y).score(X, Y) > 0.6
