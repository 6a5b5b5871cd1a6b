"""Make a `KMeans` take input of either precision, as cuML's does.

scikit-learn's raises unless its input has the dtype of its centres. What mends that must be made
of scikit-learn's own parts, so that the model still pickles with no need of us.
"""

import functools
from typing import Any

from gpupickle.imports import import_name
from gpupickle.objects.stubs import is_stub, make_stub
from gpupickle.registry import TYPE_RULES, ReplaceWith
from gpupickle.unpickling.session import current_session

_HOOK = "_check_test_data"  # the method through which all of its input passes
_VALIDATE = "sklearn.utils.validation", "validate_data"


def cast_input(model: Any) -> Any:
    """Have a fitted `KMeans` cast its input to the dtype of its centres."""
    if hasattr(model, "_validate_data") and not hasattr(model, "__sklearn_tags__"):  # until 1.6
        validate = functools.partial(model._validate_data)
    else:
        validate = functools.partial(import_name(*_VALIDATE), model)
    options = {"accept_sparse": "csr", "accept_large_sparse": False, "order": "C", "reset": False}
    vars(model)[_HOOK] = functools.partial(validate, dtype=model.cluster_centers_.dtype, **options)
    return model


def resolve(module: str, qualname: str) -> Any:
    """Keep from an untrusted file the function in that hook, which sets attributes when called."""
    is_kept = (module, qualname) == _VALIDATE and not current_session().runs_code
    return make_stub(module, qualname) if is_kept else NotImplemented


@TYPE_RULES.add("check_state", "sklearn.cluster._kmeans.KMeans")
def check_kmeans(model: Any, state: Any) -> Any:
    """Make the hook anew, since an untrusted file may not put anything in a method's place."""
    if is_stub(model) or _HOOK not in state:
        return state
    current_session().set_state(model, {name: state[name] for name in state if name != _HOOK})
    return ReplaceWith(cast_input(model))
