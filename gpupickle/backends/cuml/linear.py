"""cuML's linear models as scikit-learn's."""

from typing import Any

import numpy as np

from gpupickle.backends.cuml.state import Saved, fitted
from gpupickle.backends.rapids import Refusal
from gpupickle.format.strides import Array
from gpupickle.objects.stubs import is_stub


def ridge_options(saved: Saved, cls: Any) -> dict[str, Any]:
    return {"solver": {"eig": "cholesky", "svd": "svd"}.get(saved.get("solver"), "auto")}


def descent_options(saved: Saved, cls: Any) -> dict[str, Any]:
    """cuML's coordinate descent stops as early with ten times the tolerance."""
    return {"tol": saved.number("tol", default=1e-3) / 10}


def logistic_options(saved: Saved, cls: Any) -> dict[str, Any]:
    penalty = saved.get("penalty", default="none")
    share = {"l1": 1.0, "elasticnet": saved.get("l1_ratio")}.get(penalty, 0.0)
    options = {"solver": "saga" if share else "lbfgs", **class_weight(saved, cls)}
    if cls().get_params().get("penalty") == "l2":  # until scikit-learn 1.8
        ratio = share if penalty == "elasticnet" else None
        return {**options, "penalty": None if penalty == "none" else penalty, "l1_ratio": ratio}
    return {**options, "l1_ratio": share, **({"C": np.inf} if penalty == "none" else {})}


def class_weight(saved: Saved, cls: Any) -> dict[str, Any]:
    """Old logistic models turned this option into an array that is indexed by the label."""
    given = saved.get("class_weight" if "class_weight" in saved.raw else "class_weight_")
    is_array = isinstance(given, np.ndarray)
    return {"class_weight": dict(enumerate(given.tolist())) if is_array else given}


def regression(model: Any, saved: Saved) -> Any:
    coef, intercept = weights(saved)
    is_old = "target_dtype" in saved.raw  # until 25.12, when one target always gave a vector
    if is_old and coef.ndim == 2 and coef.size != saved.need("n_features_in_", "n_cols"):
        coef = _by_target(coef, saved)
    elif is_old or "solver_model" in saved.raw:
        coef = coef.reshape(-1)
    intercept = intercept[0] if coef.ndim == 1 else intercept
    return fitted(
        model,
        coef_=coef,
        intercept_=intercept,
        n_features_in_=coef.shape[-1],
        **saved.take("n_iter_"),
    )


def _by_target(coef: Array, saved: Saved) -> Array:
    """Give weights a row for each target. Until 25.04 they had a column."""
    if coef.shape[0] == coef.shape[1] and "_verbose" in saved.raw:  # 25.02 to 25.10
        raise Refusal("it has as many targets as features, and does not say which are its rows")
    is_transposed = coef.shape[0] == saved.width
    return np.ascontiguousarray(coef.T) if is_transposed else coef


def logistic(model: Any, saved: Saved) -> Any:
    coef, intercept = weights(saved)
    classes = saved.classes("classes_")
    is_wrapped = is_stub(saved.raw.get("classes_")) or "_classes_" in saved.raw
    if "solver_model" in saved.raw and is_wrapped:
        # Until 25.04 the solver took the labels for indices, and `predict` gave those.
        classes = np.arange(len(classes)).astype(classes.dtype)
    steps = saved.get("n_iter_", default=saved.inner("solver_model").get("num_iters", default=0))
    return fitted(classifier(model, coef, intercept, classes), n_iter_=np.atleast_1d(steps))


def classifier(model: Any, coef: Array, intercept: Array, classes: Array) -> Any:
    """Fill a linear classifier, which has a row of weights for each class, or one for two."""
    coef, rows = np.atleast_2d(coef), 1 if len(classes) == 2 else len(classes)
    if len(coef) != rows:
        raise Refusal(f"it has {len(classes)} classes, but weights for {len(coef)}")
    intercept = np.broadcast_to(intercept, rows).copy()
    return fitted(
        model, coef_=coef, intercept_=intercept, classes_=classes, n_features_in_=coef.shape[1]
    )


def weights(saved: Saved) -> tuple[Array, Array]:
    """The coefficients and the intercepts, which until 25.12 a solver may hold."""
    solver = saved.inner("solver_model")
    if "coef_" not in saved and type(saved.raw.get("solver_model")).__name__ == "QN":
        table = solver.array("_coef_")  # a row for each feature, and then the intercepts
        if solver.need("fit_intercept"):
            return np.ascontiguousarray(table[:-1].T), table[-1]
        return np.ascontiguousarray(table.T), np.zeros(1, table.dtype)
    holder = saved if "coef_" in saved else solver
    coef = holder.array("coef_")
    return coef, intercepts(holder if "intercept_" in holder else solver, saved, coef)


def intercepts(holder: Saved, saved: Saved, coef: Array) -> Array:
    if "intercept_" in holder or saved.need("fit_intercept"):
        return holder.array("intercept_").reshape(-1).astype(coef.dtype)
    return np.zeros(1, coef.dtype)
