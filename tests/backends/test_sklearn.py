"""Estimators that other releases of scikit-learn saved. tests/sklearn_sweep wrote them."""

import io
import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import pytest
import sklearn
from sklearn.ensemble import BaggingClassifier, GradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MinMaxScaler

import gpupickle
from gpupickle.unpickling.loop import OpcodeLoop
from tests.sklearn_sweep import cases, sweep

DATA = Path(__file__).parents[1] / "data" / "sklearn"
RELEASES = ["1.0.2", "1.1.3", "1.2.2", "1.3.2", "1.4.2", "1.5.2", "1.6.1", "1.7.2", "1.8.0"]
RELEASES += ["1.9.1"]
HERE = sklearn.__version__.split(".")[:2]  # 1.10 needs a later Python than most environments have
LIBLINEAR = 'three: LR(solver="liblinear", penalty="l1")'
# Plain pickle gives other answers for these, and no error.
SILENT = [
    ("1.3.2", "three: RandomForestClassifier()"),
    ("1.4.2", "text: TfidfVectorizer()"),
    ("1.7.2", LIBLINEAR),
    ("1.6.1", 'two: LR(multi_class="multinomial")'),
    ("1.5.2", 'three: LR(solver="newton-cholesky")'),
    ("1.5.2", "three: AdaBoostClassifier()"),
    ("1.7.2", "three: OneVsRestClassifier(KNeighborsClassifier(2))"),
    ("1.8.0", "real: BayesianRidge()"),
    ("1.4.2", "reals: PLSRegression()"),
]
# With it these raise an error, at the load or when they are used.
LOUD = [
    ("1.0.2", 'three: KNeighborsClassifier(4, weights="distance", algorithm="ball_tree", p=3)'),
    ("1.2.2", "three: GradientBoostingClassifier()"),
    ("1.1.3", "three: HistGradientBoostingClassifier()"),
    ("1.5.2", "real: PoissonRegressor()"),
    (
        "1.2.2",
        'three: GridSearchCV(LR(solver="liblinear"), {"C": [0.1, 1], "penalty": ["l1", "l2"]})',
    ),
]
PLAINLY = dict.fromkeys(SILENT, "wrong") | dict.fromkeys(LOUD, "refused") | {LOUD[2]: "fails"}
if HERE != ["1", "9"]:  # whose trees no longer take the old nodes
    PLAINLY |= dict.fromkeys((SILENT[0], SILENT[5]), "refused")
DESCENT = 'three: SparseCoder(np.tri(4)[1:], transform_algorithm="lasso_cd", transform_alpha=0.1)'
SAMPLES = "holes: IterativeImputer(sample_posterior=True, max_iter=2, min_value=0, max_value=5)"
REFUSED = (
    "GradientBoostingClassifier(init=LR())",
    "IterativeImputer(keep_empty_features=True",
    "two: OneVsOneClassifier(GaussianNB())",
    'metric="wminkowski"',
    DESCENT,
    *(["PassiveAggressive"] if HERE != ["1", "9"] else []),
)
NEEDS_ITS_SCIPY = "1.9.1", "SplineTransformer"  # which pickled a function that has since moved


def judged(release, case, loads=gpupickle.loads, refit=False):
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", gpupickle.GPUPickleWarning)
        return sweep.judge(release, case, *sweep.stored()[release][case], loads, refit)


def old(release, case):
    return gpupickle.loads(sweep.stored()[release][case][0])


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_sweep_gives_its_old_answers(release):
    """All of the oldest release, and of each other a different third. `count` runs the whole."""
    number = RELEASES.index(release)
    chosen = list(sweep.stored()[release])[number % 3 :: 3 if number else 1]
    verdicts = {case: judged(release, case, refit=n % 7 == 0) for n, case in enumerate(chosen)}
    assert len(verdicts) > 120
    refused = REFUSED + NEEDS_ITS_SCIPY[1:] * (release == NEEDS_ITS_SCIPY[0])
    assert not {
        case: verdict
        for case, verdict in verdicts.items()
        if verdict[0] != "right"
        and not (verdict[0] == "refused" and any(words in case for words in refused))
    }


@pytest.mark.parametrize("release, case", SILENT + LOUD)
def test_what_plain_pickle_gets_wrong_works_and_refits(release, case):
    assert judged(release, case, pickle.loads)[0] == PLAINLY[release, case]
    assert judged(release, case, refit=True) == ("right", "")


def safely(data, _):
    return gpupickle.loads(data, safe=True, trusted=["sklearn"])


def portably(data, _):
    with gpupickle.portable():
        return pickle.loads(data, fix_imports=False)


def converted(data, folder):
    gpupickle.convert(io.BytesIO(data), folder / "new.pkl")
    return gpupickle.load(folder / "new.pkl")


def saved_again(data, folder):
    return safely(gpupickle.dumps(gpupickle.loads(data)), folder)


@pytest.mark.parametrize("route", [safely, portably, converted, saved_again])
@pytest.mark.parametrize("release, case", [*SILENT[:3], *LOUD[:4]])
def test_every_route_upgrades(tmp_path, route, release, case):
    assert judged(release, case, lambda data: route(data, tmp_path)) == ("right", "")


def mapped(path):
    with gpupickle.portable():
        return joblib.load(path, mmap_mode="r")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("load", [gpupickle.load, mapped])
@pytest.mark.parametrize("name", ["1.2.2-forest", "1.2.2-tfidf", "1.6.1-columns"])
def test_joblibs_files_give_their_old_answers_without_a_warning(name, load):
    with np.load(DATA / f"{name}.npz") as expected:
        answer = load(DATA / f"{name}.joblib").predict_proba(expected["x"])
        np.testing.assert_allclose(answer, expected["answer"])


def test_a_calibrator_keeps_its_scores_when_it_is_saved_again(tmp_path):
    case = "three: CalibratedClassifierCV(GradientBoostingClassifier())"
    assert judged("1.9.1", case, lambda data: saved_again(data, tmp_path)) == ("right", "")


def test_what_would_give_other_answers_is_refused():
    words = "saved with scikit-learn 1.2.2, cannot work with(.|\n)*gpupickle env FILE DIR"
    with pytest.raises(gpupickle.LoadError, match=words):
        old("1.2.2", "three: GradientBoostingClassifier(init=LR())")


def test_codes_are_refused_only_across_the_release_that_changed_their_tolerance():
    assert judged("1.7.2", DESCENT, pickle.loads)[0] == "wrong"
    with pytest.raises(gpupickle.LoadError, match=r"(?s)lasso_cd.*gpupickle env"):
        old("1.7.2", DESCENT)
    assert judged("1.8.0", DESCENT) == ("right", "")


@pytest.mark.parametrize("release, plainly", [("1.0.2", "fails"), ("1.8.0", "wrong")])
def test_an_imputer_draws_its_old_samples(release, plainly):
    assert judged(release, SAMPLES, pickle.loads)[0] == plainly
    assert judged(release, SAMPLES, refit=True) == ("right", "")


@pytest.mark.parametrize("listed", [lambda grid: grid, lambda grid: [grid]], ids=["one", "list"])
def test_an_old_search_tries_its_values_under_their_new_names(monkeypatch, listed):
    bag = BaggingClassifier(LogisticRegression())
    search = GridSearchCV(bag, listed({"base_estimator__C": [1]}))
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.3.2")
        data = pickle.dumps(search)
    assert gpupickle.loads(data).param_grid == listed({"estimator__C": [1]})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_one_class_against_the_rest_is_refitted_so():
    model, (x, y, asked) = old("1.7.2", LIBLINEAR), cases.DATA["three"]
    assert isinstance(model, LogisticRegression)
    expected = OneVsRestClassifier(LogisticRegression(**model.get_params())).fit(x[:30], y[:30])
    for refitted in sklearn.clone(model).fit(x[:30], y[:30]), model.fit(x[:30], y[:30]):
        np.testing.assert_allclose(refitted.predict_proba(asked), expected.predict_proba(asked))


def test_a_dropped_algorithm_is_refitted_as_todays():
    model, (x, y, _) = old("1.5.2", "three: AdaBoostClassifier()"), cases.DATA["three"]
    stock = cases.ESTIMATORS["AdaBoostClassifier"]
    assert type(model) is not stock
    assert type(sklearn.clone(model)) is type(model.fit(x, y)) is stock


@pytest.mark.parametrize(
    "release, case",
    [("1.3.2", "three: DecisionTreeClassifier()"), ("1.2.2", "three: IsolationForest()")],
)
def test_a_users_subclass_is_upgraded_although_it_records_no_version(release, case):
    name = case.split()[1].removesuffix("()")
    stock = cases.ESTIMATORS[name]
    rename = {f"{stock.__module__}.{name}": type("Mine", (stock,), {})}

    def loads(data):
        return gpupickle.loads(
            data.replace(b"_sklearn_version", b"_forgotten_thing"), rename=rename
        )

    assert judged(release, case, loads) == ("right", "")


@pytest.mark.slow
def test_no_row_harms_a_current_state_that_records_no_version():
    def loads(data):
        return gpupickle.loads(data.replace(b"_sklearn_version", b"_forgotten_thing"))

    (current,) = (release for release in sweep.stored() if release.split(".")[:2] == HERE)
    verdicts = {case: judged(current, case, loads) for case in list(sweep.stored()[current])[::2]}
    assert not {case: verdict for case, verdict in verdicts.items() if verdict[0] != "right"}


def test_a_current_estimator_gains_no_attribute():
    data = pickle.dumps(GradientBoostingRegressor(n_estimators=2).fit([[0], [1]], [0, 1]))
    assert vars(gpupickle.loads(data)).keys() == vars(pickle.loads(data)).keys()


def test_a_current_file_of_ours_stays_on_the_c_unpickler(monkeypatch):
    data = gpupickle.dumps(MinMaxScaler().fit([[0], [2]]))
    monkeypatch.delattr(OpcodeLoop, "load")
    assert gpupickle.loads(data).transform([[1]]).tolist() == [[0.5]]


@pytest.mark.parametrize("dumps", [pickle.dumps, gpupickle.dumps])
@pytest.mark.parametrize("version", ["0.23.2", "1.99.0"])
def test_a_release_beyond_the_table_is_said_to_be_unproven(monkeypatch, dumps, version):
    scaler = MinMaxScaler().fit([[0], [2]])
    del scaler.clip
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.__version__", version)
        patch.setattr("sklearn.base.__version__", version)
        data = dumps(scaler)
    with pytest.warns(gpupickle.GPUPickleWarning, match=f"{version}.*unproven") as warned:
        assert gpupickle.loads(data).transform([[1]]).tolist() == [[0.5]]
    assert len(warned) == 1
