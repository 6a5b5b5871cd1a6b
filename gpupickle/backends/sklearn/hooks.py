"""Make a `KMeans` behave as cuML's does, by attributes that hide two of its methods.

They must be made of scikit-learn's own parts, so that the model still pickles with no need of us.
"""

import functools
from typing import Any

from gpupickle.imports import import_name
from gpupickle.objects.stubs import is_stub, make_stub
from gpupickle.registry import TYPE_RULES, ReplaceWith
from gpupickle.unpickling.session import current_session

_INPUT, _DISTANCES = "_check_test_data", "_transform"
_VALIDATE = "sklearn.utils.validation", "validate_data"
_SQUARE = "sklearn.utils.extmath", "safe_sqr"
_MEASURE = "sklearn.cluster._kmeans", "_BaseKMeans._transform"
_APPLY = "sklearn.pipeline", "FeatureUnion.transform"


def cast_input(model: Any) -> Any:
    """Have a fitted `KMeans` cast its input to the dtype of its centres. Any other would raise."""
    if hasattr(model, "_validate_data") and not hasattr(model, "__sklearn_tags__"):  # until 1.6
        validate = functools.partial(model._validate_data)
    else:
        validate = functools.partial(import_name(*_VALIDATE), model)
    options = {"accept_sparse": "csr", "accept_large_sparse": False, "order": "C", "reset": False}
    vars(model)[_INPUT] = functools.partial(validate, dtype=model.cluster_centers_.dtype, **options)
    return model


def square_distances(model: Any) -> Any:
    """Have `transform` give the squares of the distances, also to the centres of a later fit.

    The union of one is there because a pipeline's own `transform` is not pickled by its name.
    """
    functions = functools.partial(import_name(*_MEASURE), model), import_name(*_SQUARE)
    steps = map(import_name("sklearn.preprocessing", "FunctionTransformer"), functions)
    pipeline = import_name("sklearn.pipeline", "make_pipeline")(*steps)
    union = import_name("sklearn.pipeline", "make_union")(pipeline)
    vars(model)[_DISTANCES] = functools.partial(import_name(*_APPLY), union)
    return model


_HOOKS = {_INPUT: cast_input, _DISTANCES: square_distances}


def resolve(module: str, qualname: str) -> Any:
    """Keep from an untrusted file the hooks' functions, which set attributes and call others."""
    is_kept = (module, qualname) in (_VALIDATE, _SQUARE, _MEASURE, _APPLY)
    if is_kept and not current_session().names.may_import(module, qualname):
        return make_stub(module, qualname)
    return NotImplemented


@TYPE_RULES.add("check_state", "sklearn.cluster._kmeans.KMeans")
def check_kmeans(model: Any, state: Any) -> Any:
    """Make the hooks anew, since an untrusted file may not put anything in a method's place."""
    if is_stub(model) or _INPUT not in state:
        return state
    current_session().set_state(model, {name: state[name] for name in state if name not in _HOOKS})
    for name in _HOOKS.keys() & state.keys():
        _HOOKS[name](model)
    return ReplaceWith(model)
