"""cuML's `KMeans` as scikit-learn's."""

from typing import Any

import numpy as np

from gpupickle.backends.cuml.state import Saved, fitted, sklearn
from gpupickle.backends.sklearn.hooks import cast_input, square_distances
from gpupickle.errors import LoadError
from gpupickle.registry import TYPE_RULES
from gpupickle.unpickling.session import current_session

_CHAINS = (
    "sklearn.pipeline.Pipeline",
    "sklearn.pipeline.FeatureUnion",
    "sklearn.compose._column_transformer.ColumnTransformer",
)


class _Undecided(dict[int, Any]):
    """By id: the twins of one load whose `transform` may or may not have given squares."""


def options(saved: Saved, cls: Any) -> dict[str, Any]:
    init = saved.get("init")
    return {"init": init} if isinstance(init, np.ndarray) or init == "random" else {}


def kmeans(model: Any, saved: Saved) -> Any:
    centres = saved.array("cluster_centers_")
    if "init_size" in saved.raw:  # 26.08, which squares its distances, or a later one
        current_session().local(_Undecided)[id(model)] = model
    elif not saved.raw.keys() & {"n_cols", "_params"}:  # from 24.10
        square_distances(model)
    fitted(
        model,
        cluster_centers_=centres,
        n_features_in_=centres.shape[1],
        _n_features_out=len(centres),
        _n_threads=sklearn("utils._openmp_helpers._openmp_effective_n_threads")(),
        **saved.take("labels_ inertia_ n_iter_"),
    )
    return cast_input(model)


@TYPE_RULES.add("after_load", *_CHAINS)
def check_chain(chain: Any) -> None:
    """Refuse the steps that follow such a twin."""
    if not (undecided := current_session().local(_Undecided)):
        return
    fields = vars(chain)
    feeding = *fields.get("steps", ())[:-1], *fields.get("transformer_list", ())
    if any(id(step) in undecided for _, step, *_ in (*feeding, *fields.get("transformers_", ()))):
        raise LoadError(
            "a step was fitted on the distances of cuML's KMeans, which 26.08 squares and 26.10 "
            "does not, and the file does not tell which of the two wrote it"
        )
