"""cuML's `KMeans` as scikit-learn's, also where other steps were fitted on its distances."""

from typing import Any

import numpy as np

from gpupickle.backends.cuml.state import Saved, fitted, sklearn
from gpupickle.backends.sklearn.precision import cast_input
from gpupickle.errors import LoadError
from gpupickle.registry import TYPE_RULES
from gpupickle.unpickling.session import current_session

_CHAINS = (
    "sklearn.pipeline.Pipeline",
    "sklearn.pipeline.FeatureUnion",
    "sklearn.compose._column_transformer.ColumnTransformer",
)


class _Squaring:
    """Notes on the models whose `transform` gave squared distances, as from 24.10 to 26.08."""

    def __init__(self) -> None:
        self.models: dict[int, tuple[Any, bool]] = {}  # by id: a twin, and whether that is certain
        self.pairs: dict[int, Any] = {}  # by id: the pipelines that have been put around them


def options(saved: Saved, cls: Any) -> dict[str, Any]:
    init = saved.get("init")
    return {"init": init} if isinstance(init, np.ndarray) or init == "random" else {}


def kmeans(model: Any, saved: Saved) -> Any:
    centres = saved.array("cluster_centers_")
    if not saved.raw.keys() & {"n_cols", "_params"}:
        is_certain = "init_size" not in saved.raw  # which 26.08 and 26.10 both have
        current_session().local(_Squaring).models[id(model)] = model, is_certain
    fitted(
        model,
        cluster_centers_=centres,
        n_features_in_=centres.shape[1],
        _n_features_out=len(centres),
        _n_threads=sklearn("utils._openmp_helpers._openmp_effective_n_threads")(),
        **saved.take("labels_ inertia_ n_iter_"),
    )
    return cast_input(model)


@TYPE_RULES.add("repair", *_CHAINS)
def square_distances(chain: Any, state: Any) -> Any:
    """Give the steps that follow such a model the squares that they were fitted on."""
    squaring = current_session().local(_Squaring)
    if not squaring.models or id(chain) in squaring.pairs:
        return state
    for key in "steps", "transformer_list", "transformers_":
        steps = state.get(key, [])
        for at, (name, step, *rest) in enumerate(steps[:-1] if key == "steps" else steps):
            if id(step) in squaring.models:
                steps[at] = name, _with_squares(step, squaring), *rest
    return state


def _with_squares(model: Any, squaring: _Squaring) -> Any:
    if not squaring.models[id(model)][1]:
        raise LoadError(
            "a step was fitted on the distances of cuML's KMeans, which 26.08 squares and 26.10 "
            "does not, and the file does not tell which of the two wrote it"
        )
    square = sklearn("preprocessing.FunctionTransformer")(np.square)
    pair = sklearn("pipeline.make_pipeline")(model, square)
    return squaring.pairs.setdefault(id(pair), pair)


@TYPE_RULES.add("after_load", *_CHAINS)
def square_distances_in_ours(chain: Any) -> None:
    """The same for a file of ours, whose states are not repaired."""
    square_distances(chain, vars(chain))
