"""What earlier releases of torchvision and XGBoost saved, and a UMAP of another Python."""

import io
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone

import gpupickle
from tests.data.versions import make_fitted
from tests.support import releases
from tests.support.workers import ROOT, fresh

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


@pytest.mark.parametrize("case", ["T.GaussianBlur(3)", "T.RandomPerspective(p=1)"])
def test_a_transform_keeps_its_old_rounding_when_it_is_saved_again(case):
    transforms = pytest.importorskip("torchvision.transforms")
    from tests.data.versions.make_torchvision import answer_of

    data, answer = gpupickle.loads(releases.data("torchvision-0.9.1.pkl"))[case, "image"]
    for dumps in pickle.dumps, gpupickle.dumps:
        found = answer_of(gpupickle.loads(dumps(gpupickle.loads(data))), "image")
        np.testing.assert_array_equal(found, answer)
    current = eval(case, {"T": transforms})
    assert (answer_of(current, "image") != answer).any()
    assert type(gpupickle.loads(pickle.dumps(current))) is type(current)


def test_such_transforms_as_a_release_saved_them():
    from tests.data.versions.make_torchvision import answer_of

    for transform, answer in gpupickle.load(ROOT / "tests/data/golden/0.3.0/transforms.pkl.xz"):
        np.testing.assert_array_equal(answer_of(transform, "image"), answer)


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


def test_a_umap_of_another_python_gives_its_old_points_or_is_refused():
    def use(data, older):
        import umap

        for model in gpupickle.loads(data), releases.load_safely(data):
            assert model._input_distance_func is umap.distances.euclidean
        with pytest.raises(gpupickle.LoadError, match=r"(?s)points elsewhere.*gpupickle env"):
            gpupickle.loads(older)
        return make_fitted.answer_of(model)

    pytest.importorskip("numba")
    [(_, data, answer)] = releases.cases("umap-0.6.1.pkl")
    (_, older, _), *_ = releases.cases("umap-0.5.6.pkl")
    assert b"_unpickle__CustomPickled" in data
    found = fresh(use, data, older, env={"NUMBA_DISABLE_JIT": "1"})
    np.testing.assert_allclose(found, answer, atol=1e-3)


@pytest.mark.parametrize("name", ["torchvision-0.9-resize", "transformers-4.46.3-bert"])
def test_a_model_gives_the_answer_that_was_kept_beside_it(name):
    pytest.importorskip(name.partition("-")[0])
    kept = np.load(io.BytesIO(releases.data(f"first/{name}.npz")))
    output = gpupickle.loads(releases.data(f"first/{name}.pt"))(torch.tensor(kept["x"]))
    answer = getattr(output, "logits", output).detach()
    np.testing.assert_allclose(answer, kept["answer"], atol=1e-5)


def test_trees_that_would_crash_xgboost_are_refused():
    xgboost = pytest.importorskip("xgboost", "3.2")
    [(_, data, _)] = releases.cases("vectors-2.1.4.pkl")
    with pytest.raises(gpupickle.LoadError, match=r"(?s)multi_output_tree.*gpupickle env"):
        gpupickle.loads(data)
    current = make_fitted.vectors_cases(xgboost)["vectors"]
    found = gpupickle.loads(pickle.dumps(current))
    assert (make_fitted.answer_of(found) == make_fitted.answer_of(current)).all()
