"""The edits for transformers that only one row of the table needs."""

from typing import Any

import numpy as np

from gpupickle.backends.sklearn.rows import (
    is_fitted,
    is_word,
    retire,
    written_by,
)
from gpupickle.imports import import_name
from gpupickle.objects.stubs import is_stub
from gpupickle.registry import TYPE_RULES, ReplaceWith, State
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade, release


def idf_from_matrix(_: Any, state: State) -> None:
    if "_idf_diag" in state:
        state["idf_"] = state.pop("_idf_diag").diagonal()


def idf_to_matrix(_: Any, state: State) -> None:
    if "idf_" in state:
        state["_idf_diag"] = import_name("scipy.sparse", "diags")(state.pop("idf_"), format="csr")


def keep_open_gamma(_: Any, state: State) -> None:
    """None meant one over the number of features at hand, which differs for the inverse."""
    if is_fitted(state):
        state.setdefault("gamma_", state["gamma"])


def keep_tolerant_bins(_: Any, state: State) -> None:
    """A value just under an edge counted as on it, as 0.3 does for 0.1 + 0.2."""
    if "bin_edges_" in state and "subsample" not in state:
        state["bin_edges_"] = edges = state["bin_edges_"].copy()
        for feature, each in enumerate(edges):
            inner = each[1:-1] - 1e-8
            edges[feature] = np.r_[each[0], inner / (1 + 1e-5 * np.sign(inner)), each[-1]]


def remake_splines(_: Any, state: State) -> None:
    """SciPy 1.17 keeps a spline's fields under other names."""
    for spline in state.get("bsplines_", ()):
        if "k" in vars(spline) or "_k" in vars(spline):
            current_session().check_change(spline, None)
            spline.__dict__ = vars(_spline_of(vars(spline)))


@TYPE_RULES.add("repair", "scipy.interpolate._bsplines.BSpline")
def repair_spline(spline: Any, state: Any) -> Any:
    """A later SciPy does not take a dict for a spline's state at all."""
    is_old = type(state) is dict and "__setstate__" in vars(type(spline)) and not is_stub(spline)
    return ReplaceWith(_spline_of(state)) if is_old else state


def _spline_of(state: State) -> Any:
    fields = {name.lstrip("_"): value for name, value in state.items()}
    parts = [fields[name] for name in ("t", "c", "k", "extrapolate", "axis")]
    return import_name("scipy.interpolate", "BSpline").construct_fast(*parts)


def wrap_periodic_splines(_: Any, state: State) -> None:
    """It wrapped its input around itself, and now leaves that to each spline."""
    if "bsplines_" in state and state["extrapolation"] == "periodic":
        remake_splines(_, state)
        make = import_name("scipy.interpolate", "BSpline").construct_fast
        state["bsplines_"] = [make(old.t, old.c, old.k, "periodic") for old in state["bsplines_"]]


def no_constant_features(state: State) -> Any:
    return np.zeros(len(state["bsplines_"]), bool)


def one_hot_widths(state: State) -> list[int]:
    dropped = state["drop_idx_"]
    return [
        len(categories) - (dropped is not None and dropped[feature] is not None)
        for feature, categories in enumerate(state["categories_"])
    ]


def regroup_drops(_: Any, state: State) -> None:
    if "_drop_idx_after_grouping" in state:
        state["drop_idx_"] = state["_drop_idx_after_grouping"]


def scale_nmf_penalty(obj: Any, state: State) -> None:
    """`alpha` is gone, and `alpha_W` is multiplied by the number of features."""
    is_in_use = state.get("alpha_W") == 0 and state.get("alpha_H") == "same"
    if is_in_use and isinstance(state.get("alpha"), int | float) and "components_" in state:
        if state.get("regularization") in ("deprecated", "both", "transformation"):
            state["alpha_W"] = state["alpha"] / state["components_"].shape[1]
        retire(obj, state, "alpha")


def pin_transform_alpha(_: Any, state: State) -> None:
    """By default it was 1, and is now `alpha`."""
    if written_by() and state.get("alpha", 1) != 1 and state["transform_alpha"] is None:
        state["transform_alpha"] = state["alpha"] if release(written_by()) >= (1, 2) else 1.0


def codes_by_descent(state: State) -> bool:
    has_atoms = "components_" in state or "dictionary" in state
    return has_atoms and is_word(state.get("transform_algorithm"), "lasso_cd")


def measure_dictionary(_: Any, state: State) -> None:
    if written_by():
        state["n_components_"], state["n_features_in_"] = np.shape(state["dictionary"])


def keep_unfilled_columns(_: Any, state: State) -> None:
    """A constant that is itself missing left the columns in, which are now dropped."""
    if "statistics_" in state and "_fill_dtype" not in state:
        statistics = state["statistics_"]
        state["_fill_dtype"] = statistics.dtype
        if is_word(state["strategy"], "constant") and (statistics != statistics).any():
            state["keep_empty_features"] = True


def retype_constant(_: Any, state: State) -> None:
    """A constant is now kept as an object, and marked as missing for an empty column."""
    if "_fill_dtype" in state and is_word(state["strategy"], "constant"):
        statistics = state["statistics_"]
        if (statistics != statistics).any() and not state["keep_empty_features"]:
            raise CannotUpgrade("this release would keep the columns that it drops")
        state["statistics_"] = statistics.astype(state["_fill_dtype"])


def find_empty_features(_: Any, state: State) -> None:
    if "imputation_sequence_" in state and "_is_empty_feature" not in state:
        if state.get("keep_empty_features"):
            raise CannotUpgrade("keep_empty_features then made it replace the known values too")
        state["_is_empty_feature"] = np.isnan(state["initial_imputer_"].statistics_)


def drop_empty_constants(_: Any, state: State) -> None:
    """It dropped the empty columns that a constant had filled, and now leaves that to `imputer`."""
    if "_is_empty_feature" in state and not state.get("keep_empty_features"):
        imputer = state["initial_imputer_"]
        current_session().check_change(imputer, None)
        imputer.statistics_ = np.where(state["_is_empty_feature"], np.nan, imputer.statistics_)


def forget_unknown_names(_: Any, state: State) -> None:
    """It learnt its inputs' names only if it validated them, and frames now need those."""
    if written_by() and "n_features_in_" not in state and not state["validate"]:
        state["feature_names_out"] = None


def fit_passthroughs(_: Any, state: State) -> None:
    """Where a fitted `ColumnTransformer` had the word "passthrough", it now has a transformer."""

    def transformer(name: str) -> Any:
        made = import_name("sklearn.preprocessing", "FunctionTransformer")(
            accept_sparse=True, check_inverse=False, feature_names_out="one-to-one"
        )
        columns = state["_transformer_to_input_indices"][name]
        made.n_features_in_ = len(columns)
        if "feature_names_in_" in state:
            made.feature_names_in_ = state["feature_names_in_"][columns]
        made._sklearn_output_config = dict(state.get("_sklearn_output_config", {}))
        return made

    if "transformers_" in state:
        state["transformers_"] = [
            (name, transformer(name) if is_word(step, "passthrough") else step, columns)
            for name, step, columns in state["transformers_"]
        ]


def keep_plain_prefixes(_: Any, state: State) -> None:
    """Any text counted as true, and is now a pattern for the names."""
    if written_by() and "verbose_feature_names_out" in state:
        state["verbose_feature_names_out"] = bool(state["verbose_feature_names_out"])


def pin_threshold(_: Any, state: State) -> None:
    """Keep the writer's default, which is lower for the estimators that it knew to be sparse."""
    estimator = state.get("estimator_", state["estimator"])
    fields, name = vars(estimator), type(estimator).__name__
    ratio: Any = fields.get("l1_ratio_", fields.get("l1_ratio"))
    if state["threshold"] is not None or not written_by() or not np.all(np.equal(ratio, 1)):
        return
    written = release(written_by())
    if "ElasticNet" in name:
        is_sparse = written >= (1, 1) and not (name.startswith("MultiTask") and written >= (1, 7))
        state["threshold"] = 1e-5 if is_sparse else "mean"
    elif name.startswith("LogisticRegression") and fields.get("penalty", "l1") != "l1":
        state["threshold"] = 1e-5 if written >= (1, 8) else "mean"


def split_mds_metric(obj: Any, state: State) -> None:
    if type(state.get("metric")) is bool:
        state["dissimilarity"] = str(state["dissimilarity"]).replace("deprecated", "euclidean")
        state["metric_mds"], state["metric"] = state["metric"], state["dissimilarity"]
        retire(obj, state, "dissimilarity")
