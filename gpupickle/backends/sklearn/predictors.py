"""The edits for classifiers and regressors that only one row of the table needs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.backends.sklearn.rows import (
    Edit,
    as_fitted,
    installed,
    is_stock,
    is_word,
    keep_old_way,
    retire,
    written_by,
)
from gpupickle.format.strides import Array
from gpupickle.imports import import_name, ours
from gpupickle.registry import State
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade, release

# Boosting


def _is_obsolete(loss: Any) -> bool:
    return loss is not None and not type(loss).__module__.startswith("sklearn._loss.loss")


def remake_boosting_loss(obj: Any, state: State) -> None:
    if not _is_obsolete(state.get("_loss")):
        return
    state.pop("loss_", None)
    state["n_trees_per_iteration_"] = n_trees = state["estimators_"].shape[1]
    state["_loss"] = as_fitted(obj, state)._get_loss(sample_weight=None)
    if n_trees > 1 and not is_word(state["init_"], "zero"):
        # The first guess, log(prior), is now less its mean. The first trees give that back.
        if not is_word(getattr(state["init_"], "strategy", None), "prior"):
            raise CannotUpgrade("the scores of its init estimator are now centred")
        eps = np.finfo(np.float32).eps
        old = np.log(np.clip(state["init_"].class_prior_, eps, 1 - eps))
        new = np.log(np.maximum(state["init_"].class_prior_, np.finfo(float).eps))
        for tree, lost in zip(state["estimators_"][0], old - new + new.mean(), strict=True):
            tree.tree_.value[:] += lost / state["learning_rate"]


def remake_histogram_loss(obj: Any, state: State) -> None:
    if _is_obsolete(state.get("_loss")):
        state["_baseline_prediction"] = np.reshape(state["_baseline_prediction"], (1, -1))
        state["_loss"] = as_fitted(obj, state)._get_loss(sample_weight=None)


def retire_criterion(obj: Any, state: State) -> None:
    if written_by():
        retire(obj, state, "criterion")


def keep_plain_votes(obj: Any, state: State) -> None:
    if written_by() and "estimators_" in state and state.get("algorithm") == "SAMME":
        keep_old_way(obj, "the scores that SAMME gave")


def keep_real_votes(obj: Any, state: State) -> None:
    if state.get("algorithm") == "SAMME.R" and "estimators_" in state:
        keep_old_way(obj, "the SAMME.R algorithm")
        state["_is_real"] = True
    retire(obj, state, "algorithm")


# Linear models


def remake_linear_loss(obj: Any, state: State) -> None:
    if "_family_instance" in state:
        del state["_family_instance"], state["_link_instance"]
        state.pop("family", None)
        state["_base_loss"] = as_fitted(obj, state)._get_loss()


def drop_descent_loss(_: Any, state: State) -> None:
    """Each fit makes its loss anew, and nothing else uses it."""
    for name in "loss_function_", "_loss_function_":
        if written_by() or name == "loss_function_":
            state.pop(name, None)


def names_cholesky_scheme(scheme: str) -> Edit:
    """By default, newton-cholesky fitted one class against the rest, and now fits them all."""

    def edit(_: Any, state: State) -> None:
        chosen = state.get("multi_class", "deprecated")
        is_default = chosen == "auto" or (chosen == "deprecated" and written_by())
        has_many = len(state.get("classes_", ())) > 2
        if is_default and has_many and state["solver"] == "newton-cholesky":
            state["multi_class"] = scheme

    return edit


class _Schemes:
    has_one_against_rest = False  # whether a model in this load was fitted so


def keep_logistic_scheme(obj: Any, state: State) -> None:
    """`multi_class` is gone: two classes always get a sigmoid, and more a softmax."""
    if "multi_class" not in state:
        return
    session, what = current_session(), "its choice of multi_class"
    scheme, n_classes = state["multi_class"], len(state.get("classes_", ()))
    is_one_against_rest = scheme in ("ovr", "warn") or state["solver"] == "liblinear"
    schemes = session.local(_Schemes)
    if n_classes > 2 and is_one_against_rest:
        keep_old_way(obj, what)
        schemes.has_one_against_rest = True
    elif n_classes == 2 and scheme == "multinomial":
        keep_old_way(obj, what)
        state["_is_softmax"] = True
    elif not n_classes and is_one_against_rest and is_stock(obj):
        # A search or an ensemble is refitted from this, which liblinear would refuse.
        session.later(lambda: keep_old_way(obj, what) if schemes.has_one_against_rest else None)
    retire(obj, state, "multi_class")
    if state["penalty"] in ("l1", "l2") and "l1_ratio" in state:
        state["l1_ratio"] = float(state["penalty"] == "l1")
    if state["penalty"] == "l2":
        retire(obj, state, "penalty")


def drop_penalty(obj: Any, state: State) -> None:
    """`penalty` is gone, and the share of L1 says what it did."""
    penalty, is_searched = state.get("penalty", "deprecated"), "l1_ratios" in state
    name = "l1_ratios" if is_searched else "l1_ratio"
    if is_word(penalty, "l1", "l2", None) or is_word(state.get(name), None, "warn"):
        share = float(penalty == "l1")
        state[name] = (share,) if is_searched else share
    if penalty is None:
        state["C"] = np.inf
    if penalty != "elasticnet":  # which `pin_threshold` has to tell from "l1"
        retire(obj, state, "penalty")


def recompute_pls(_: Any, state: State) -> None:
    """The coefficients have changed their name, their shape and their scale."""
    here = release(installed())
    if "x_rotations_" not in state or "_x_std" not in state or here < (1, 1):
        return
    coef = state["x_rotations_"] @ state["y_loadings_"].T * state["_y_std"]
    if not written_by() and "_predict_1d" in state and not np.allclose(state["coef_"], coef.T):
        return  # a subclass that is up to date, and may have set its own
    if here >= (1, 5):
        coef = coef / state["_x_std"][:, None]
    state["_coef_" if here < (1, 3) else "coef_"] = coef.T
    state.setdefault("intercept_", state["_y_mean"])
    state.setdefault("_predict_1d", False)
    if state["_predict_1d"] and here < (1, 3, 1):
        raise CannotUpgrade("this release would give its predictions another shape")


def unscale_uncertainty(_: Any, state: State) -> None:
    """With `normalize`, the deviations were computed from centred and scaled features."""
    if state.get("_normalize") and "sigma_" in state:
        if release(installed()) < (1, 9):
            raise CannotUpgrade("normalize is gone, and its deviations would change")
        kept = state["lambda_"] < state["threshold_lambda"] if "threshold_lambda" in state else ...
        scale = state["X_scale_"][kept]
        state["sigma_"] = state["sigma_"] / np.outer(scale, scale)


def keep_uncentred(_: Any, state: State) -> None:
    """The features are now centred for ``return_std``, which is all that reads the offset."""
    if written_by() and "X_offset_" in state and not state.get("_normalize"):
        state["X_offset_"] = np.zeros_like(state["X_offset_"])


def count_alphas(obj: Any, state: State) -> None:
    if type(state.get("n_alphas")) is int:
        if is_word(state["alphas"], None, "warn"):
            state["alphas"] = state["n_alphas"]
        retire(obj, state, "n_alphas")


def settle_probability(obj: Any, state: State) -> None:
    if "support_" in state:
        state.setdefault("_effective_probability", state["probability"] is True)
    if state.get("probability") is False and "classes_" in state and written_by():
        retire(obj, state, "probability")


def as_row(_: Any, state: State) -> None:
    if "coef_" in state:
        state["coef_"] = np.atleast_2d(state["coef_"])


def label_classes(state: State) -> Any:
    return state["_label_binarizer"].classes_


# Neighbours


def drop_unused_weights(_: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A Minkowski distance had a vector of one zero, which would now be taken for its weights."""
    power, weights, *rest = state
    return (power, np.empty(0), *rest) if np.array_equal(weights, [0]) else state


def add_room_to_work(_: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
    """An older Mahalanobis distance writes into its vector, and beyond it if that is too short."""
    power, _, matrix = state
    return power, np.zeros(len(matrix)), matrix


def has_priors(state: State) -> bool:
    return not is_word(state.get("priors", "uniform"), "uniform")


def equal_priors(state: State) -> Array:
    return np.full(len(state["classes_"]), 1 / len(state["classes_"]))


# Meta-estimators


def can_tie(state: State) -> bool:
    """Whether one-vs-rest picks one class by probabilities, which are often equal."""
    if "estimators_" not in state or state["label_binarizer_"].y_type_ != "multiclass":
        return False
    first = state["estimators_"][0]
    return not (hasattr(first, "decision_function") or "GaussianProcess" in type(first).__name__)


def keep_last_of_ties(obj: Any, state: State) -> None:
    if written_by() and can_tie(state):
        keep_old_way(obj, "its way to break ties")


def takes_logits(state: State) -> bool:
    """Whether a calibrator is given other values from 1.10 on."""
    estimator = state["estimator"]
    is_same = state["method"] == "isotonic" and not hasattr(estimator, "decision_function")
    return hasattr(estimator, "predict_proba") and not is_same


def keep_calibrated_scores(_: Any, state: State) -> None:
    if written_by() and takes_logits(state):
        is_binary = len(state["classes"]) == 2 and state["method"] == "temperature"
        if is_binary and not hasattr(state["estimator"], "decision_function"):
            raise CannotUpgrade("its temperature would now scale other logits")
        state["estimator"] = ours("backends.sklearn.retired.CalibratedScores")(state["estimator"])


def freeze_prefit(_: Any, state: State) -> None:
    if is_word(state.get("cv"), "prefit"):
        frozen = import_name("sklearn.frozen", "FrozenEstimator")(state["estimator"])
        state.update(estimator=frozen, cv=None, ensemble="auto")


def searches(successor: Callable[[str, Any], tuple[str, Any]]) -> Edit:
    """Have a search try `successor(name, values)` for each parameter that its estimator lacks."""

    def edit(_: Any, state: State) -> None:
        for field in state.keys() & {"param_grid", "param_distributions"}:
            state[field] = mended(state[field], state["estimator"])

    def mended(grid: Any, estimator: Any) -> Any:
        if type(grid) is list:
            return [mended(each, estimator) for each in grid]
        if type(grid) is not dict or all(successor(*pair)[0] == pair[0] for pair in grid.items()):
            return grid
        known = estimator.get_params()
        return dict(pair if pair[0] in known else successor(*pair) for pair in grid.items())

    return edit


def for_base_estimator(name: str, values: Any) -> tuple[str, Any]:
    return name.replace("base_estimator", "estimator"), values


def for_penalty(name: str, values: Any) -> tuple[str, Any]:
    """The shares of L1 that the values for `penalty` stood for."""
    if name.endswith("penalty") and np.iterable(values) and set(values) <= {"l1", "l2"}:
        return name.removesuffix("penalty") + "l1_ratio", [float(each == "l1") for each in values]
    return name, values


def has_many_labels(state: State) -> bool:
    return type(state.get("_label_encoder")) is list


def is_fitted_pair(state: State) -> bool:
    """Whether one-vs-one has two classes, and only probabilities to tell them by."""
    pairs = state.get("estimators_", [])
    return len(pairs) == 1 and not hasattr(pairs[0], "decision_function")
