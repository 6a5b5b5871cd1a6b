"""What earlier releases of torchvision and XGBoost saved, and a UMAP of another Python."""

import numpy as np
import pytest
from sklearn.base import clone

import gpupickle
from tests.data.versions import make_fitted
from tests.support import releases
from tests.support.workers import fresh

pytestmark = pytest.mark.slow

EACH_MODE = pytest.mark.parametrize("load", [gpupickle.loads, releases.load_safely])


@EACH_MODE
@pytest.mark.parametrize("name", releases.names("torchvision-*"))
def test_torchvisions_models_and_transforms_give_their_old_answers(name, load):
    pytest.importorskip("torchvision")
    from tests.data.versions.make_torchvision import answer_of

    for (case, kind), data, answer in releases.cases(name):
        atol = 1e-4 * np.abs(answer).max()
        np.testing.assert_allclose(answer_of(load(data), kind), answer, atol=atol, err_msg=case)


@EACH_MODE
@pytest.mark.filterwarnings("ignore:.*If you are loading a serialized model")
@pytest.mark.parametrize("name", releases.names("xgboost-*"))
def test_xgboosts_wrappers_predict_print_and_are_fitted_again(name, load):
    pytest.importorskip("xgboost")
    for case, data, answer in releases.cases(name):
        model = load(data)
        np.testing.assert_allclose(make_fitted.answer_of(model), answer, atol=1e-5, err_msg=case)
        assert repr(model).startswith("XGB")
        if case == "binary":
            for fitted in clone(model), model:
                assert fitted.fit(make_fitted.X, 1 - make_fitted.LABELS).score(
                    make_fitted.X, 1 - make_fitted.LABELS
                ) == pytest.approx(1)


def test_a_umap_of_another_python_gets_its_functions_by_name():
    def use(data, rows):
        import umap

        for model in gpupickle.loads(data), releases.load_safely(data):
            assert model._input_distance_func is umap.distances.euclidean
        return model.transform(rows), model.embedding_

    pytest.importorskip("numba")
    (_, data, answer), *_ = releases.cases("umap-0.5.6.pkl")
    # Compiling takes a minute. Without it UMAP draws other random numbers, so points land nearby.
    found, fitted = fresh(use, data, make_fitted.X[:8] * 0.9, env={"NUMBA_DISABLE_JIT": "1"})
    assert np.abs(found - answer).max() < np.ptp(fitted, axis=0).min() / 4
