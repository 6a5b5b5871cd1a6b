"""cuML's estimators load as scikit-learn's.

The files of 26.10 were written by cuML itself. Older layouts are built here from a fitted
scikit-learn estimator, whose answers they must give.
"""

import copy
import gzip
import io
import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax
from sklearn import (
    cluster,
    datasets,
    decomposition,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    pipeline,
    preprocessing,
    svm,
)
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV

import gpupickle
from gpupickle.cli.commands import main
from tests.support.rapids import Reduced, cuml_array, estimator, instance, named, saved, serialized
from tests.support.savers import joblib_saved
from tests.support.workers import CORPUS, needs_corpus

pytestmark = [
    pytest.mark.filterwarnings("ignore:cuML's whitened PCA"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

DATA = Path(__file__).parents[1] / "data" / "rapids"
MADE = DATA / "cuml-26.10"
EXPECTED = dict(np.load(MADE / "expected.npz"))
FRAMES = pickle.loads(gzip.decompress((DATA / "treelite-frames.pkl.gz").read_bytes()))
X, Y = datasets.load_iris(return_X_y=True)
X = X.astype(np.float32)
TWO = Y == 1
NUMBER = X[:, 0] + Y
SAFE = {"safe": True, "trusted": ["sklearn"]}
METHODS = "predict", "predict_proba", "decision_function", "transform"


def loaded(obj, **options):
    return gpupickle.loads(saved(obj), **options)


def assert_close(found, expected):
    assert found.shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    else:
        np.testing.assert_array_equal(found, expected)


def assert_answers_as(model, original, rows=X):
    assert type(model) is type(original)
    for method in (name for name in METHODS if hasattr(original, name)):
        for dtype in np.float32, np.float64:
            found = getattr(model, method)(rows.astype(dtype))
            assert_close(found, getattr(original, method)(rows))


def assert_refused(obj, reason):
    with pytest.raises(gpupickle.MissingCodeError, match=reason):
        loaded(obj)
    assert isinstance(loaded(obj, missing="stub"), gpupickle.Missing)


# Files of cuML 26.10


def by_convert(path, tmp_path):
    gpupickle.convert(path, tmp_path / "new.pkl")
    assert type(gpupickle.load(tmp_path / "new.pkl", **SAFE)).__module__.startswith("sklearn.")
    return pickle.loads((tmp_path / "new.pkl").read_bytes())


def by_pickling_again(path, tmp_path):
    data = pickle.dumps(gpupickle.load(path))
    assert b"gpupickle" not in data
    assert b"cuml" not in data
    return pickle.loads(data)


ROUTES = {
    "load": lambda path, _: gpupickle.load(path),
    "safe": lambda path, _: gpupickle.load(path, **SAFE),
    "convert": by_convert,
    "again": by_pickling_again,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("path", sorted(MADE.glob("*.pkl")), ids=lambda path: path.stem)
def test_an_estimator_gives_its_answers_for_either_precision(path, route, tmp_path):
    model = ROUTES[route](path, tmp_path)
    assert type(model).__module__.startswith("sklearn.")
    assert repr(model).startswith(path.stem.partition("-")[0])
    for key in (key for key in EXPECTED if key.startswith(f"{path.stem}.")):
        for dtype in np.float32, np.float64:
            found = getattr(model, key.partition(".")[2])(EXPECTED["X"].astype(dtype))
            if path.stem == "KNeighborsRegressor":  # some neighbours are equally far
                assert np.isclose(found, EXPECTED[key]).mean() > 0.9
            else:
                assert_close(found, EXPECTED[key])


@pytest.mark.parametrize("path", sorted(MADE.glob("*.pkl")), ids=lambda path: path.stem)
def test_a_clone_can_be_fitted_and_the_tools_agree_with_load(path):
    model, weights = gpupickle.load(path), gpupickle.weights(path)
    clone(model).fit(X[::4], TWO[::4].astype(int))
    public = [name for name in weights if hasattr(model, name) and name.endswith("_")]
    assert public or "estimators_.4.tree_.threshold" in weights or "_fit_X" in weights
    for name in public:
        np.testing.assert_array_equal(weights[name], getattr(model, name))
    report = gpupickle.inspect(path)
    assert (report["missing"], report["may_need_gpu"]) == ([], [])
    assert {name.partition(".")[0] for name in report["needs"]} - {"numpy"} == {"sklearn"}
    assert "into those of scikit-learn" in report["verdict"]
    with pytest.raises(gpupickle.UnsafeError) as refusal:
        gpupickle.load(path, safe=True)
    assert refusal.value.names == report["unsafe"]
    assert type(gpupickle.load(path, safe=True, trusted=report["unsafe"])) is type(model)


def test_the_command_does_not_say_that_cuml_is_needed(capsys):
    main(["inspect", str(MADE / "KMeans.pkl")])
    assert re.search(r"^needs +numpy, sklearn$", capsys.readouterr().out, re.MULTILINE)


def test_kmeans_still_checks_the_width_of_its_input():
    with pytest.raises(ValueError, match="features"):
        gpupickle.load(MADE / "KMeans.pkl").predict(np.ones((2, 9)))


def test_without_scikit_learn_the_error_names_it_and_convert_keeps_the_model(
    no_frameworks, tmp_path
):
    def convert(path):
        with pytest.raises(gpupickle.MissingCodeError, match=r"sklearn\.svm"):
            gpupickle.load(path)
        assert gpupickle.inspect(path)["missing"] == ["sklearn.svm._classes.SVC"]
        gpupickle.convert(path, tmp_path / "new.pkl")

    no_frameworks(convert, MADE / "SVC.pkl")
    assert_close(gpupickle.load(tmp_path / "new.pkl").predict(X), EXPECTED["SVC.predict"])


def test_where_cuml_works_it_stays_cuml(one_gpu):
    def load(data):
        module = types.ModuleType("cuml")
        module.KMeans = type("KMeans", (), {})
        sys.modules |= dict.fromkeys(("cuml", "cuml.cluster", "cuml.cluster.kmeans"), module)
        try:
            assert type(gpupickle.loads(data)) is module.KMeans
            assert type(gpupickle.loads(data, device="cpu")) is cluster.KMeans
        finally:
            del sys.modules["cuml"], sys.modules["cuml.cluster"], sys.modules["cuml.cluster.kmeans"]
        return gpupickle.load(MADE / "KMeans.pkl").predict(X)  # whose arrays were on the GPU

    data = saved(instance("cuml.cluster.kmeans.KMeans", n_clusters=2))
    assert_close(one_gpu(load, data), EXPECTED["KMeans.predict"])


def test_the_accelerators_file_loads_without_running_its_bytecode(monkeypatch):
    monkeypatch.setitem(sys.modules, "joblib.externals.cloudpickle.cloudpickle", None)
    assert "coef_" in gpupickle.weights(DATA / "accel-26.10.pkl")
    model = gpupickle.load(DATA / "accel-26.10.pkl")
    assert_answers_as(model, linear_model.Ridge().fit(np.eye(3), [1.0, 2, 3]), np.eye(3))


# Older layouts


def linear(name, model, release, **more):
    arrays, attributes = {"coef_": model.coef_}, {"intercept_": float(model.intercept_)}
    if "solver" in more:
        solver = estimator(more.pop("solver"), release, arrays, n_cols=4, **attributes)
        arrays, attributes = {}, {"solver_model": solver}
    return estimator(
        f"linear_model.{name}", release, arrays, fit_intercept=True, **attributes, **more
    )


def logistic(model, release, classes=None, **more):
    table = np.vstack([model.coef_.T, *[model.intercept_] * model.fit_intercept])
    solver = estimator(
        "solvers.qn.QN", release, {"_coef_": table}, fit_intercept=model.fit_intercept, n_cols=4
    )
    classes = {"classes_": model.classes_ if classes is None else classes}
    return estimator(
        "linear_model.logistic_regression.LogisticRegression",
        release,
        classes if release < 25.04 else {},
        **({} if release < 25.04 else classes),
        solver_model=solver,
        **{"penalty": "l2", "C": 1.0, **more},
    )


def machine(model, release, **more):
    """An SVC of two classes, or an SVR."""
    vectors = model.support_vectors_
    arrays = {"dual_coef_": model.dual_coef_, "support_": model.support_}
    if release < 0.17:
        more["_intercept_"] = model.intercept_[0]
    else:
        arrays["_intercept_"] = model.intercept_
    if release >= 25.12:
        more |= {"classes_": model.classes_, "_gamma": model._gamma, "shape_fit_": model.shape_fit_}
    else:
        more |= {"_gamma_val": model._gamma, "n_rows": 150, "n_cols": 4}
        if hasattr(model, "classes_"):
            labels = "_unique_labels" if release < 0.17 else "_unique_labels_"
            arrays[labels], more["target_dtype"] = model.classes_.astype("f4"), model.classes_.dtype
    if "support_vectors_" not in more:
        arrays["support_vectors_"] = vectors.astype(np.float32)
    name = "svm.svc.SVC" if hasattr(model, "classes_") else "svm.svr.SVR"
    options = {key: getattr(model, key) for key in ("kernel", "degree", "gamma", "coef0", "C")}
    return estimator(name, release, arrays, n_features_in_=4, **options, **more)


def several(wrapper, release, **more):
    """An SVC around one of scikit-learn's wrappers for several classes."""
    wrapper = copy.copy(wrapper)
    wrapper.estimator = estimator("svm.svc.SVC", release, kernel="rbf")
    wrapper.estimators_ = [machine(each, release) for each in wrapper.estimators_]
    name = "OneVsOneClassifier" if release >= 25.12 else "MulticlassClassifier"
    inner = estimator(
        f"multiclass.multiclass.{name}", release, multiclass_estimator=wrapper, n_features_in_=4
    )
    more["_multiclass" if release >= 25.12 else "multiclass_svc"] = inner
    return estimator("svm.svc.SVC", release, kernel="rbf", n_features_in_=4, **more)


def calibrated(model, release):
    model = copy.deepcopy(model)
    model.estimator = estimator("svm.svc.SVC", release, kernel="rbf")
    for fold in model.calibrated_classifiers_:
        fold.estimator = (machine if len(model.classes_) == 2 else several)(fold.estimator, release)
    return estimator("svm.svc.SVC", release, kernel="rbf", prob_svc=model, n_features_in_=4)


def linear_machine(model, release, **more):
    name = type(model).__name__
    arrays = {
        "coef_": np.atleast_2d(model.coef_),
        "intercept_": model.intercept_ if model.fit_intercept else None,
        "classes_": model.classes_.astype("f4") if name == "LinearSVC" else None,
        **more.pop("arrays", {}),
    }
    more |= {f"_{name}__loss": model.loss, "fit_intercept": model.fit_intercept, "penalty": "l1"}
    return estimator(f"svm.linear_{name[-3:].lower()}.{name}", release, arrays, **more)


def nearest(model, release, labels, **more):
    name = type(model).__name__
    arrays = {"_fit_X" if release > 23 else "X_m": X, "y": labels}
    if name == "KNeighborsClassifier":
        arrays["classes_"] = np.unique(labels)
    more = {"n_neighbors": 1, "weights": "uniform", "metric": "euclidean", "n_dims": 4, **more}
    return estimator(f"neighbors.kneighbors_{name[10:].lower()}.{name}", release, arrays, **more)


def alike(name, model, release, renamed=(), **more):
    """An estimator whose arrays have scikit-learn's names."""
    arrays = {
        dict(renamed).get(key, key): value
        for key, value in vars(model).items()
        if key.endswith("_") and key != "n_features_in_"
    }
    options = {**model.get_params(), **more}
    return estimator(f"{name}.{type(model).__name__}", release, arrays, **options)


def scaler(model):
    return model, None, lambda m: alike("_thirdparty.sklearn.preprocessing._data", m, 23.04)


def bayes(model, release=22.04, **renamed):
    return model, Y * 3, lambda m: alike("naive_bayes.naive_bayes", m, release, renamed)


def without_its_rows(model):
    arrays = {key: value for key, value in vars(model).items() if key.endswith("_")}
    del arrays["n_samples_"], arrays["n_features_in_"]
    return estimator("decomposition.pca_mg.PCAMG", 23.04, arrays, n_components=2)


def rows_index():
    header = {"index_column": {"start": 0, "stop": 4}, "name": None}
    return serialized(
        "cudf.core.index.RangeIndex", {**header, "type-serialized-name": "RangeIndex"}, []
    )


TARGETS = np.column_stack([NUMBER, Y])
WORDS = np.array(["a", "b", "c"])[Y]
OVO, OVR = multiclass.OneVsOneClassifier(svm.SVC()), multiclass.OneVsRestClassifier(svm.SVC())
LEAST_SQUARES = "linear_regression.LinearRegression"


def targets(model, release):
    coef = model.coef_.T if release < 25.04 else model.coef_
    arrays = {"coef_": coef, "intercept_": model.intercept_}
    return estimator(f"linear_model.{LEAST_SQUARES}", release, arrays, n_features_in_=4)


# Each is an estimator, what it is fitted to, and a function that gives it in one of the layouts.
LAYOUTS = {
    "least squares 0.15": (
        linear_model.LinearRegression(),
        NUMBER,
        lambda m: linear(LEAST_SQUARES, m, 0.15),
    ),
    "two targets 23.04": (linear_model.LinearRegression(), TARGETS, lambda m: targets(m, 23.04)),
    "two targets 25.06": (linear_model.LinearRegression(), TARGETS, lambda m: targets(m, 25.06)),
    "ridge on Dask": (linear_model.Ridge(), NUMBER, lambda m: linear("ridge_mg.RidgeMG", m, 22.04)),
    "ridge on a frame": (
        linear_model.Ridge(),
        NUMBER,
        lambda m: linear("ridge.Ridge", m, 24.12, solver_="eig", feature_names_in_=rows_index()),
    ),
    "lasso 0.15": (
        linear_model.Lasso(0.1),
        NUMBER,
        lambda m: linear("lasso.Lasso", m, 0.15, solver="solvers.cd.CD"),
    ),
    "elastic net 23.04": (
        linear_model.ElasticNet(0.1),
        NUMBER,
        lambda m: linear("elastic_net.ElasticNet", m, 23.04, solver="solvers.cd.CD"),
    ),
    "logistic 0.15": (linear_model.LogisticRegression(), Y, lambda m: logistic(m, 0.15)),
    "logistic of two": (
        linear_model.LogisticRegression(),
        TWO * 1,
        lambda m: logistic(m, 22.04, penalty="l1"),
    ),
    "logistic without intercept": (
        linear_model.LogisticRegression(fit_intercept=False),
        Y,
        lambda m: logistic(m, 23.04, penalty="none"),
    ),
    "logistic that gave indices": (
        linear_model.LogisticRegression(),
        Y,
        lambda m: logistic(m, 24.10, np.array([0, 1, 7])),
    ),
    "logistic of words": (
        linear_model.LogisticRegression(),
        WORDS,
        lambda m: logistic(m, 25.04, penalty="elasticnet", l1_ratio=0.5),
    ),
    "SVC 0.15": (svm.SVC(), TWO * 5, lambda m: machine(m, 0.15)),
    "SVC 22.04": (
        svm.SVC(kernel="poly", coef0=1.0, degree=2),
        TWO * 5,
        lambda m: machine(m, 22.04),
    ),
    "SVR 23.04": (svm.SVR(kernel="linear"), NUMBER, lambda m: machine(m, 23.04)),
    "one against one": (OVO, Y * 2, lambda m: several(m, 23.04)),
    "one against the rest": (OVR, Y * 2, lambda m: several(m, 21.06)),
    "probabilities": (
        CalibratedClassifierCV(svm.SVC(), cv=2),
        TWO * 5,
        lambda m: calibrated(m, 24.10),
    ),
    "probabilities of three": (
        CalibratedClassifierCV(OVO, cv=2),
        Y,
        lambda m: calibrated(m, 22.04),
    ),
    "linear SVC": (svm.LinearSVC(), Y * 2, lambda m: linear_machine(m, 24.10)),
    "linear SVR": (svm.LinearSVR(fit_intercept=False), NUMBER, lambda m: linear_machine(m, 22.04)),
    "neighbours 0.15": (
        neighbors.KNeighborsClassifier(1),
        Y * 4,
        lambda m: nearest(m, 0.15, Y * 4),
    ),
    "neighbours 24.10": (
        neighbors.KNeighborsClassifier(1, p=1),
        Y * 4,
        lambda m: nearest(m, 24.10, Y[:, None] * 4, metric="taxicab"),
    ),
    "neighbours' mean": (
        neighbors.KNeighborsRegressor(1),
        TARGETS,
        lambda m: nearest(m, 22.04, TARGETS),
    ),
    "multinomial 0.15": bayes(naive_bayes.MultinomialNB(), 0.15),
    "Bernoulli": bayes(naive_bayes.BernoulliNB(binarize=2.0)),
    "complement": bayes(naive_bayes.ComplementNB(norm=True)),
    "categorical": bayes(naive_bayes.CategoricalNB(min_categories=8)),
    "Gaussian 22.04": bayes(naive_bayes.GaussianNB(), var_="sigma_", class_prior_="class_prior"),
    "Gaussian 26.02": bayes(naive_bayes.GaussianNB(), 26.02, var_="sigma_"),
    "standard": scaler(preprocessing.StandardScaler()),
    "standard without spread": scaler(preprocessing.StandardScaler(with_std=False)),
    "min-max": scaler(preprocessing.MinMaxScaler((-1, 2))),
    "max-abs": scaler(preprocessing.MaxAbsScaler()),
    "robust": scaler(preprocessing.RobustScaler(with_centering=False)),
    "normalizer": scaler(preprocessing.Normalizer("l1")),
    "binarizer": scaler(preprocessing.Binarizer(threshold=2.0)),
    "PCA 0.15": (decomposition.PCA(2), None, lambda m: alike("decomposition.pca", m, 0.15)),
    "PCA on Dask": (decomposition.PCA(2), None, without_its_rows),
    "SVD 22.04": (
        decomposition.TruncatedSVD(2),
        None,
        lambda m: alike("decomposition.tsvd", m, 22.04),
    ),
    "k-means 0.15": (
        cluster.KMeans(3, n_init=1),
        None,
        lambda m: alike("cluster.kmeans", m, 0.15, init="k-means||", n_cols=4),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_older_layout_gives_the_answers_of_what_it_was_made_from(layout, tmp_path):
    original, target, write = LAYOUTS[layout]
    original = clone(original).fit(X, target)
    (path := tmp_path / "old.pkl").write_bytes(saved(write(original)))
    for route in ROUTES.values():
        assert_answers_as(model := route(path, tmp_path), original)
    assert not hasattr(model, "feature_names_in_")
    clone(model).fit(X, target)


@pytest.mark.parametrize(
    "dumps",
    [
        lambda obj: pickle.dumps(obj, 2),
        joblib_saved,
        lambda obj: gpupickle.dumps(obj, by_value=False),
    ],
    ids=["pickle", "joblib", "dump"],
)
@pytest.mark.parametrize("options", [{}, SAFE], ids=["trusted", "safe"])
def test_estimators_are_replaced_wherever_they_are_held(dumps, options):
    steps = preprocessing.StandardScaler(), linear_model.LogisticRegression()
    original = pipeline.make_pipeline(*steps).fit(X, Y)
    last = logistic(steps[1], 22.04)
    first = alike("_thirdparty.sklearn.preprocessing._data", steps[0], 22.04)
    holder = types.SimpleNamespace(
        model=pipeline.Pipeline([("a", first), ("b", last)]), also=(last,)
    )
    found = gpupickle.loads(saved(holder, dumps), **options)
    assert_answers_as(found.model, original)
    assert found.also[0] is found.model[-1]


def test_weights_names_a_solvers_table_as_the_twin_does():
    original = linear_model.LogisticRegression().fit(X, Y)
    weights = gpupickle.weights(io.BytesIO(saved(logistic(original, 0.15))))
    for name in "coef_", "intercept_", "classes_":
        assert_close(weights[name], getattr(original, name))


def test_an_svc_predicts_by_its_own_probabilities():
    original = svm.SVC().fit(X, np.where(TWO, "yes", "no"))
    model = loaded(machine(original, 25.12, _probA=np.array([-3.0]), _probB=np.array([2.0])))
    second = expit(3 * original.decision_function(X) - 2)
    assert_close(model.predict_proba(X)[:, 1], second)
    assert_close(model.predict(X), original.classes_[(second > 0.5) * 1])
    assert (model.predict(X) != original.predict(X)).any()


def test_a_new_svc_of_three_classes_looks_its_labels_up():
    original, classes = clone(OVO).fit(X, Y), np.array(["a", "b", "c"])
    model = loaded(several(original, 25.12, classes_=classes))
    assert_close(model.predict(X), classes[original.predict(X)])
    slopes, offsets = np.array([-1.0, -2, -3]), np.array([0.0, 1, 2])
    model = loaded(several(original, 25.12, classes_=classes, _probA=slopes, _probB=offsets))
    shares = expit(-(slopes * original.decision_function(X) + offsets))
    assert_close(model.predict_proba(X), shares / shares.sum(1, keepdims=True))


def test_an_svc_that_was_fitted_on_sparse_rows_takes_either_kind():
    original = svm.SVC().fit(X, TWO * 1)
    rows = scipy.sparse.csr_matrix(original.support_vectors_)
    parts = {name: cuml_array(getattr(rows, name), 24.10) for name in ("data", "indices", "indptr")}
    vectors = instance("cuml.internals.array_sparse.SparseCumlArray", shape=rows.shape, **parts)
    model = loaded(machine(original, 24.10, support_vectors_=vectors))
    assert_answers_as(model, original)
    assert_close(model.predict(scipy.sparse.csr_matrix(X)), original.predict(X))


def each_way(obj):
    """The twin as it is loaded, and when it has been saved again."""
    model = loaded(obj)
    safely = loaded(obj, **SAFE), gpupickle.loads(gpupickle.dumps(model), **SAFE)
    return model, loaded(model), *safely


@pytest.mark.parametrize("release, name", [(24.10, "probScale_"), (25.12, "prob_scale_")])
@pytest.mark.parametrize("labels", [TWO * 1, Y], ids=["two", "three"])
def test_a_linear_svc_has_its_probabilities(labels, release, name):
    original = svm.LinearSVC().fit(X, labels)
    scale = np.array([[2.0, 1], [0.5, 3], [1, -2]])[: len(original.coef_)]
    scores = original.decision_function(X) * scale[:, 0] + scale[:, 1]
    chances = softmax(np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores, 1)
    assert (chances.argmax(1) != original.predict(X)).any()
    for model in each_way(linear_machine(original, release, arrays={name: scale})):
        assert_close(model.predict_proba(X), chances)
        assert_close(model.predict(X), chances.argmax(1) if release > 25 else original.predict(X))
    assert type(clone(model)).__module__.startswith("sklearn.")


def test_a_new_kmeans_gives_the_squares_of_its_distances(tmp_path):
    means = cluster.KMeans(3, n_init=1).fit(X)
    new = alike("cluster.kmeans", means, 25.06, n_features_in_=4)
    (path := tmp_path / "old.pkl").write_bytes(saved(new))
    for model in *each_way(new), *(route(path, tmp_path) for route in ROUTES.values()):
        assert type(model) is cluster.KMeans
        assert_close(model.transform(X.astype(float)), means.transform(X) ** 2)
    assert_close(model.fit(X + 9).transform(model.cluster_centers_).diagonal(), np.zeros(3))


def test_the_steps_after_a_kmeans_get_what_it_gave_or_are_refused():
    means = cluster.KMeans(3, n_init=1).fit(X)
    last = linear_model.Ridge().fit(means.transform(X) ** 2, NUMBER)
    steps = [("a", alike("cluster.kmeans", means, 25.06, n_features_in_=4)), ("b", last)]
    writers = pickle.dumps, lambda obj: gpupickle.dumps(obj, by_value=False)
    for dumps in writers:
        model = gpupickle.loads(saved(pipeline.Pipeline(steps), dumps))
        assert_close(model.predict(X), last.predict(means.transform(X) ** 2))
    steps[0][1].init_size = 0
    for dumps in writers:
        with pytest.raises(gpupickle.LoadError, match=r"26\.08 squares"):
            gpupickle.loads(saved(pipeline.Pipeline(steps), dumps))
    assert_close(loaded(pipeline.Pipeline(steps[:1])).predict(X), means.predict(X))


def test_an_unfitted_estimator_keeps_its_options():
    model = loaded(estimator("svm.svc.SVC", 23.04, {"dual_coef_": None}, kernel="poly", C=3.0))
    assert model.get_params() == svm.SVC(kernel="poly", C=3.0).get_params()
    assert not hasattr(model, "support_")


def test_a_whitened_pca_keeps_the_scale_of_its_fit_for_any_number_of_rows():
    with pytest.warns(gpupickle.GPUPickleWarning, match="number of rows in each call"):
        model = gpupickle.load(MADE / "PCA-whiten.pkl")
    assert_close(model.transform(EXPECTED["X"][:1]), EXPECTED["PCA-whiten.transform"][:1])


# Forests


def forest(frames, classes=None):
    name = "RandomForestRegressor" if classes is None else "RandomForestClassifier"
    arrays = {} if classes is None else {"classes_": classes}
    more = {"num_classes": len(classes)} if arrays else {}
    options = {"n_estimators": 3, "max_features": "auto", "max_leaves": -1, "max_depth": 3}
    return estimator(
        f"ensemble.{name.lower()}.{name}",
        23.04,
        arrays,
        treelite_serialized_model=frames,
        n_cols=4,
        **options,
        **more,
    )


@pytest.mark.parametrize("kind", ["three", "two", "number"])
@pytest.mark.parametrize("treelite", FRAMES)
def test_the_frames_of_each_treelite_give_the_forests_answers(treelite, kind):
    frames, answers, _ = FRAMES[treelite][kind]
    classes = None if kind == "number" else np.arange(answers.shape[1]) + 5
    model = loaded(forest(frames, classes))
    assert_close(model.predict(X) if classes is None else model.predict_proba(X), answers)
    assert classes is None or set(model.predict(X)) == set(classes)
    total = np.nan if treelite == "0.92" else 1  # its builder keeps no counts of rows
    assert model.feature_importances_.sum() == pytest.approx(total, nan_ok=True)
    clone(model).fit(X, Y)


def test_importances_are_those_of_the_forest_that_was_fitted():
    from sklearn.ensemble import RandomForestRegressor

    original = RandomForestRegressor(3, max_depth=3, bootstrap=False, max_features=2).fit(X, NUMBER)
    trees = [each.tree_ for each in original.estimators_]
    frames = old_frames(
        (
            t.children_left,
            t.children_right,
            t.feature,
            t.threshold,
            t.value[:, 0, 0],
            t.n_node_samples,
        )
        for t in trees
    )
    assert_close(loaded(forest(frames)).feature_importances_, original.feature_importances_)


def old_frames(trees):
    """Frames with the header of Treelite 0.9, and the nodes of float64 that came after it."""
    node = np.dtype("i4,i4,u4,f8,u8,f8,f8,i1,i1,?,?,?,?")
    frames = [np.array([n]) for n in (4, 1, True)] + [np.array([(b"identity", 1, 0)], "S256,f4,f4")]
    for left, right, feature, threshold, value, count in trees:
        nodes, is_split = np.zeros(len(left), node), np.array(left) >= 0
        number = np.where(is_split, threshold, value)
        fields = left, right, np.maximum(feature, 0), number, count, 0, 0, is_split, 3
        for name, values in zip(node.names, fields, strict=False):
            nodes[name] = values
        starts = np.zeros(len(left) + 1, "u8")
        frames += np.array([len(left)]), nodes, np.empty(0), starts, np.empty(0, "u4"), starts
    return {"frames": frames}


def stump(threshold, right=2):
    return [1, -1, -1], [right, -1, -1], [0, 0, 0], threshold, [0, 0, 1], 0


def test_a_row_that_equals_a_threshold_of_float64_goes_left():
    values = np.linspace(0.1, 0.9, 9)  # of which float32 rounds some up
    model = loaded(forest(old_frames(map(stump, values))))
    rows = np.repeat(values[:, None], 4, axis=1)
    assert_close(model.predict(rows), np.arange(9) / 9)
    assert np.isnan(model.estimators_[0].tree_.impurity).all()  # which nothing here tells


# What is refused


def test_umap_is_refused_with_the_reason_and_keeps_its_arrays(tmp_path):
    umap = estimator("manifold.umap.UMAP", 23.04, {"embedding_": X[:, :2]})
    assert_refused(umap, "transform is random")
    (path := tmp_path / "umap.pkl").write_bytes(saved(umap))
    with pytest.raises(gpupickle.MissingCodeError, match="transform is random"):
        gpupickle.load(path, **SAFE)
    gpupickle.convert(path, tmp_path / "new.pkl")
    for each in path, tmp_path / "new.pkl":
        assert_close(gpupickle.weights(each)["embedding_"], X[:, :2])
    assert "cuml.manifold.umap.UMAP" in gpupickle.inspect(path)["missing"]
    assert "gpupickle convert" not in gpupickle.inspect(path)["verdict"]


def test_what_is_not_understood_is_refused():
    assert_refused(
        estimator("linear_model.ridge.Ridge", 26.04, {"weights_": X}, n_cols=4), "no coef_"
    )
    assert_refused(
        estimator("cluster.kmeans.KMeans", 26.04, {"centres_": X}), "no cluster_centers_"
    )
    assert_refused(estimator("solvers.qn.QN", 23.04), "no twin")
    assert_refused(forest(old_frames([stump(0.5, right=7)])), "do not form a tree")
    assert_refused(forest(FRAMES["4.1.2"]["three"][0], np.arange(2)), "a value for each class")
    model = neighbors.KNeighborsClassifier()
    assert_refused(nearest(model, 23.04, Y, metric="inner_product"), "inner_product")
    assert_refused(nearest(model, 23.04, Y, algorithm="ivfpq"), "approximate")
    square = linear_model.LinearRegression().fit(X, X)
    assert_refused(targets(square, 25.06), "as many targets as features")


def test_convert_says_what_it_could_not_turn(tmp_path):
    data = saved(nearest(neighbors.KNeighborsClassifier(), 23.04, Y, metric="inner_product"))
    with pytest.warns(gpupickle.GPUPickleWarning, match="inner_product"):
        gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl")
    assert_close(gpupickle.weights(tmp_path / "new.pkl")["_fit_X"], X)


def test_a_pickle_in_an_arrays_header_is_judged_and_never_run(tmp_path):
    array = cuml_array(X, 22.04)
    array.reduced[1][0]["type-serialized"] = pickle.dumps(Reduced(open, (tmp_path / "ran", "w")))
    with pytest.raises(gpupickle.UnsafeError, match="open"):
        loaded(array, safe=True)
    assert_close(loaded(array), X)
    assert_close(gpupickle.weights(io.BytesIO(saved(array)))["array"], X)
    assert not (tmp_path / "ran").exists()


def test_no_other_nested_pickle_is_run_for_an_untrusted_file(tmp_path):
    data = pickle.dumps(
        Reduced(pickle.loads, (pickle.dumps(Reduced(open, (str(tmp_path / "ran"), "w"))),))
    )
    with pytest.raises(gpupickle.UnsafeError, match="loads"):
        gpupickle.loads(data, safe=True)
    gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl")
    assert not (tmp_path / "ran").exists()
    gpupickle.load(tmp_path / "new.pkl").close()
    assert (tmp_path / "ran").exists()


def test_another_project_called_raft_is_left_alone():
    with pytest.raises(gpupickle.MissingCodeError, match=r"raft\.RAFT\n"):
        loaded([estimator("svm.svc.SVC", 22.04, kernel="rbf"), named("raft.RAFT")()])


# Files that were written on GPUs


@needs_corpus
def test_real_clusters_give_the_labels_that_the_gpu_recorded():
    real = CORPUS / "tabular" / "real"
    means, pca, width = gpupickle.load(real / "cuml-22-kmeans_pca.pkl")
    hosts = np.load(real / "hosts.npz")
    for dtype in np.float32, np.float64:
        rows = pca.transform(hosts["X"])[:, :width].astype(dtype)
        assert_close(means.predict(rows), means.labels_[hosts["rows"]])
    scan, *_ = gpupickle.load(real / "cuml-22-dbscan_pca.pkl")
    assert (len(scan.labels_), scan.min_samples) == (14044, 8)
    means = gpupickle.load(real / "cuml-21.10-kmeans_mg.pkl")
    assert_close(means.predict(means.cluster_centers_), np.arange(5))


@needs_corpus
def test_a_real_forest_votes_as_its_frames_say():
    path = CORPUS / "tabular" / "real" / "cuml-21.06-forest_classifier.pkl"
    frames = gpupickle.load(path, rename={"cuml.ensemble": "absent"}, missing="stub")
    rows, votes = np.random.default_rng(0).normal(size=(9, 32)).astype("f4"), np.zeros(9)
    for nodes in frames.treelite_serialized_model["frames"][11::6]:
        for number, row in enumerate(rows):
            left, right, feature, value, *_ = nodes[0]
            while left >= 0:
                goes_left = row[feature & 0x7FFFFFFF] <= value
                left, right, feature, value, *_ = nodes[left if goes_left else right]
            votes[number] += value
    assert_close(gpupickle.load(path).predict_proba(rows)[:, 1], votes / 100)
