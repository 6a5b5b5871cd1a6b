"""Which of scikit-learn's estimators each of cuML's becomes, and how.

No file records cuML's version, so a layout is told by its keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpupickle.backends.cuml import forests, kmeans, linear, svm
from gpupickle.backends.cuml.state import Saved, configured, fitted
from gpupickle.backends.rapids import Refusal
from gpupickle.errors import warn

_PLAIN = type(None), int, float, str, dict  # what an estimator has before it is fitted


class Twin(NamedTuple):
    """How to make the twin of one kind of estimator."""

    name: str  # of its class, within `sklearn`
    fill: Callable[[Any, Saved], Any]  # (the unfitted twin, the attributes) -> the fitted twin
    same: str = ""  # the options that mean the same in both
    options: Callable[[Saved, Any], dict[str, Any]] = lambda saved, cls: {}  # the others

    def make(self, cls: Any, saved: Saved) -> Any:
        if "multiclass" in self.name:  # which takes all that it has from the wrapper within
            return self.fill(None, saved)
        options = {**saved.take(self.same), **self.options(saved, cls)}
        if type(seed := saved.get("random_state", "seed")) is int:
            options["random_state"] = seed % 2**32
        model = configured(cls, **options)
        if not _is_fitted(saved):
            return model
        model = self.fill(model, saved)
        if saved.width:
            vars(model).setdefault("n_features_in_", saved.width)
        # From 23.02 until 25.08 this is the *rows'* index, and no array.
        names = saved.get("feature_names_in_")
        if isinstance(names, np.ndarray) and names.dtype.kind in "OU" and len(names) == saved.width:
            model.feature_names_in_ = names.astype(object)
        return model


def _is_fitted(saved: Saved) -> bool:
    """Whether there is any sign of a fit, so that an unknown layout never loads as unfitted."""
    learnt = (name for name in saved.raw if name.endswith("_") and "weight" not in name)
    has_arrays = any(not isinstance(saved.get(name), _PLAIN) for name in learnt)
    return bool(saved.width or saved.inner("solver_model").width or has_arrays)


def _copying(required: str, optional: str = "") -> Callable[[Any, Saved], Any]:
    """The `fill` of an estimator whose attributes have scikit-learn's names and meanings."""

    def fill(model: Any, saved: Saved) -> Any:
        arrays = {name: saved.array(name) for name in required.split()}
        return fitted(model, **arrays, **saved.take(optional))

    return fill


# Clusters


def _dbscan_options(saved: Saved, cls: Any) -> dict[str, Any]:
    return {"metric": _METRICS.get(metric := saved.get("metric", default="euclidean"), metric)}


# Decompositions

_SPECTRUM = "components_ explained_variance_ explained_variance_ratio_ singular_values_"


def _svd(model: Any, saved: Saved) -> Any:
    _copying(_SPECTRUM)(model, saved)
    return fitted(model, n_features_in_=model.components_.shape[1])


def _pca(model: Any, saved: Saved) -> Any:
    if model.whiten and not saved.get("sparse_model"):
        # To copy cuML here would turn a single row into zeros, on which no later step was fitted.
        warn(
            "cuML's whitened PCA scales its output by the number of rows in each call. "
            "scikit-learn's always gives the scale that cuML gave to the rows that it was fitted on"
        )
    _svd(model, saved)
    # A fit on Dask does not keep the number of rows.
    rows = np.rint(model.singular_values_[0] ** 2 / (model.explained_variance_[0] or 1)) + 1
    return fitted(
        model,
        mean_=saved.array("mean_").reshape(-1),
        noise_variance_=saved.number("noise_variance_"),
        n_components_=len(model.components_),
        n_samples_=saved.number("n_samples_", "n_rows", default=int(rows)),
    )


def _tsne_options(saved: Saved, cls: Any) -> dict[str, Any]:
    steps = saved.number("max_iter", "n_iter", default=1000)
    method = "exact" if saved.get("method") == "exact" else "barnes_hut"
    return {"max_iter": steps, "n_iter": steps, "method": method}


def _tsne(model: Any, saved: Saved) -> Any:
    return _copying("embedding_", "kl_divergence_ n_iter_ learning_rate_")(model, saved)


# Neighbours

_METRICS = {
    **dict.fromkeys(("l2", "euclidean"), "euclidean"),
    **dict.fromkeys(("l1", "cityblock", "taxicab", "manhattan"), "manhattan"),
    **dict.fromkeys(("lp", "minkowski"), "minkowski"),
    **dict.fromkeys(("linf", "chebyshev"), "chebyshev"),
    **{name: name for name in ("sqeuclidean", "cosine", "correlation", "canberra", "haversine")},
}


def _neighbor_options(saved: Saved, cls: Any) -> dict[str, Any]:
    if (metric := saved.need("metric")) not in _METRICS:
        raise Refusal(f"scikit-learn does not measure distance as its metric {metric!r} does")
    if str(algorithm := saved.get("algorithm")).startswith("ivf"):
        raise Refusal(f"its {algorithm} index finds approximate neighbours, and is not saved")
    power = saved.get("effective_metric_params_", default={}).get("p", saved.get("p", default=2))
    return {"metric": _METRICS[metric], "p": power, "algorithm": "brute"}


def _rows(saved: Saved) -> Any:
    return saved.matrix("fit_X", "X_m")


def _targets(saved: Saved) -> Any:
    targets = saved.array("y")
    return targets.reshape(-1) if targets.shape[1:] == (1,) else targets


def _neighbor_classifier(model: Any, saved: Saved) -> Any:
    labels = _targets(saved)
    if "_y" in saved.raw and "_classes_" not in saved.raw:  # from 25.12, they are indices
        classes = saved.need("classes_")
        if labels.ndim == 1:
            labels = np.asarray(classes).reshape(-1)[labels]
        else:
            labels = np.column_stack(
                [its[each] for its, each in zip(classes, labels.T, strict=True)]
            )
    elif labels.ndim == 1:
        labels = saved.classes("y").reshape(-1)
    return model.fit(_rows(saved), labels)


# Naive Bayes

_COUNTS = "class_count_ class_log_prior_ feature_log_prob_"


def _bayes_options(saved: Saved, cls: Any) -> dict[str, Any]:
    """For these two, None is a choice."""
    return {"binarize": saved.get("binarize"), "priors": saved.get("priors")}


def _discrete_bayes(model: Any, saved: Saved) -> Any:
    _copying(f"{_COUNTS} feature_count_", "feature_all_")(model, saved)
    width = model.feature_log_prob_.shape[1]
    return fitted(model, classes_=saved.classes("classes_"), n_features_in_=width)


def _categorical_bayes(model: Any, saved: Saved) -> Any:
    _copying(f"{_COUNTS} category_count_")(model, saved)
    width, _, categories = model.feature_log_prob_.shape
    return fitted(
        model,
        feature_log_prob_=list(model.feature_log_prob_),
        category_count_=list(model.category_count_),
        n_categories_=np.full(width, categories),
        classes_=saved.classes("classes_"),
        n_features_in_=width,
    )


def _gaussian_bayes(model: Any, saved: Saved) -> Any:
    return fitted(
        _copying("theta_ class_count_")(model, saved),
        var_=saved.array("sigma_", "var_"),
        class_prior_=saved.array("class_prior_", "class_prior"),
        epsilon_=saved.number("epsilon_"),
        classes_=saved.classes("classes_"),
        n_features_in_=model.theta_.shape[1],
    )


# Preprocessing


def _scaler(names: str, **needed_for: str) -> Callable[[Any, Saved], Any]:
    """The `fill` of a scaler. An array may be None only if the option that needs it is off."""

    def fill(model: Any, saved: Saved) -> Any:
        for name in names.split():
            is_needed = getattr(model, needed_for.get(name, ""), True)
            setattr(model, name, saved.array(name) if is_needed else saved.get(name))
        if "n_samples_seen_" in saved:
            seen = np.asarray(saved.get("n_samples_seen_"))
            model.n_samples_seen_ = seen if seen.size > 1 else seen.reshape(-1)[0]
        return model

    return fill


def _range_options(saved: Saved, cls: Any) -> dict[str, Any]:
    return {name: tuple(ends) for name, ends in saved.take("feature_range quantile_range").items()}


def _label_encoder(model: Any, saved: Saved) -> Any:
    classes = saved.array("classes_")
    if not (classes[:-1] < classes[1:]).all():
        raise Refusal("its classes are not in order, as scikit-learn's must be")
    return fitted(model, classes_=classes)


_DESCENT = "alpha l1_ratio fit_intercept max_iter selection"
_KERNEL = "C kernel degree gamma coef0 tol epsilon cache_size"
_LINEAR_SVM = "C epsilon fit_intercept max_iter"
_NEIGHBORS = "n_neighbors weights radius"
_BAYES = "alpha fit_prior class_prior norm var_smoothing"
_FOREST = """n_estimators bootstrap min_samples_leaf min_samples_split min_impurity_decrease
    oob_score class_weight"""
_SCALERS = "_thirdparty.sklearn.preprocessing._data"
_SCALER_OPTIONS = "copy with_mean with_std with_centering with_scaling clip norm threshold"
_SCALER_FILLS = {
    "StandardScaler": _scaler(
        "mean_ var_ scale_", mean_="with_mean", var_="with_std", scale_="with_std"
    ),
    "MinMaxScaler": _scaler("min_ scale_ data_min_ data_max_ data_range_"),
    "MaxAbsScaler": _scaler("scale_ max_abs_"),
    "RobustScaler": _scaler("center_ scale_", center_="with_centering", scale_="with_scaling"),
    "Normalizer": _scaler(""),
    "Binarizer": _scaler(""),
}
_BAYES_FILLS = {
    **dict.fromkeys(("MultinomialNB", "BernoulliNB", "ComplementNB"), _discrete_bayes),
    "CategoricalNB": _categorical_bayes,
    "GaussianNB": _gaussian_bayes,
}

# By the class's name within `cuml`.
TWINS = {
    "linear_model.linear_regression.LinearRegression": Twin(
        "linear_model._base.LinearRegression", linear.regression, "fit_intercept copy_X"
    ),
    "linear_model.ridge.Ridge": Twin(
        "linear_model._ridge.Ridge", linear.regression, "alpha fit_intercept", linear.ridge_options
    ),
    **{
        f"linear_model.{module}.{name}": Twin(
            f"linear_model._coordinate_descent.{name}",
            linear.regression,
            _DESCENT,
            linear.descent_options,
        )
        for module, name in (("lasso", "Lasso"), ("elastic_net", "ElasticNet"))
    },
    "linear_model.logistic_regression.LogisticRegression": Twin(
        "linear_model._logistic.LogisticRegression",
        linear.logistic,
        "C tol fit_intercept max_iter",
        linear.logistic_options,
    ),
    "cluster.kmeans.KMeans": Twin(
        "cluster._kmeans.KMeans", kmeans.kmeans, "n_clusters n_init max_iter tol", kmeans.options
    ),
    "cluster.dbscan.DBSCAN": Twin(
        "cluster._dbscan.DBSCAN",
        _copying("labels_", "core_sample_indices_ components_"),
        "eps min_samples",
        _dbscan_options,
    ),
    "decomposition.pca.PCA": Twin("decomposition._pca.PCA", _pca, "n_components whiten copy"),
    "decomposition.tsvd.TruncatedSVD": Twin(
        "decomposition._truncated_svd.TruncatedSVD", _svd, "n_components n_iter"
    ),
    "manifold.t_sne.TSNE": Twin(
        "manifold._t_sne.TSNE",
        _tsne,
        "n_components perplexity early_exaggeration learning_rate min_grad_norm metric init angle",
        _tsne_options,
    ),
    "svm.svc.SVC": Twin("svm._classes.SVC", svm.svc, _KERNEL, svm.svm_options),
    "svm.svr.SVR": Twin("svm._classes.SVR", svm.svr, _KERNEL, svm.svm_options),
    "svm.linear_svc.LinearSVC": Twin(
        "svm._classes.LinearSVC", svm.linear_svc, _LINEAR_SVM, svm.linear_options
    ),
    "svm.linear_svr.LinearSVR": Twin(
        "svm._classes.LinearSVR", svm.linear_svr, _LINEAR_SVM, svm.linear_options
    ),
    **{
        f"multiclass.multiclass.{kind}Classifier": Twin(
            f"multiclass.{twin}Classifier", svm.multiclass
        )
        for kind, twin in (("Multiclass", "OneVsOne"), ("OneVsOne",) * 2, ("OneVsRest",) * 2)
    },
    "neighbors.nearest_neighbors.NearestNeighbors": Twin(
        "neighbors._unsupervised.NearestNeighbors",
        lambda model, saved: model.fit(_rows(saved)),
        _NEIGHBORS,
        _neighbor_options,
    ),
    "neighbors.kneighbors_classifier.KNeighborsClassifier": Twin(
        "neighbors._classification.KNeighborsClassifier",
        _neighbor_classifier,
        _NEIGHBORS,
        _neighbor_options,
    ),
    "neighbors.kneighbors_regressor.KNeighborsRegressor": Twin(
        "neighbors._regression.KNeighborsRegressor",
        lambda model, saved: model.fit(_rows(saved), _targets(saved)),
        _NEIGHBORS,
        _neighbor_options,
    ),
    **{
        f"ensemble.{name.lower()}.{name}": Twin(
            f"ensemble._forest.{name}", forests.forest, _FOREST, forests.options
        )
        for name in ("RandomForestClassifier", "RandomForestRegressor")
    },
    **{
        f"naive_bayes.naive_bayes.{name}": Twin(f"naive_bayes.{name}", fill, _BAYES, _bayes_options)
        for name, fill in _BAYES_FILLS.items()
    },
    **{
        f"{_SCALERS}.{name}": Twin(
            f"preprocessing._data.{name}", fill, _SCALER_OPTIONS, _range_options
        )
        for name, fill in _SCALER_FILLS.items()
    },
    **{
        f"preprocessing.{module}.LabelEncoder": Twin(
            "preprocessing._label.LabelEncoder", _label_encoder
        )
        for module in ("LabelEncoder", "_label")
    },
}
# What a fit on Dask leaves is a subclass, in a module beside the estimator's.
TWINS |= {
    "{0}_mg.{2}MG".format(*name.rpartition(".")).replace("TruncatedSVD", "TSVD"): twin
    for name, twin in TWINS.items()
    if name.startswith(("linear_model", "cluster", "decomposition"))
}
