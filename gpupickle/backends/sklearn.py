"""scikit-learn, as far as an old Pipeline around a net needs it."""

import importlib
from typing import Any

from gpupickle.backends import joblib, sklearn_input
from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.imports import imported
from gpupickle.registry import BACKENDS, TYPE_RULES
from gpupickle.unpickling.session import current_session

__all__ = ["joblib"]  # of which it once bundled a copy


@BACKENDS.add("resolve", "sklearn")
def resolve(module: str, qualname: str) -> Any:
    """Find a class whose module was made private in 0.22, as most were."""
    package, _, last = module.rpartition(".")
    if current_session().runs_code and "." in package:
        for candidate in module, f"{package}._{last}", package:
            try:
                return getattr(importlib.import_module(candidate), qualname)
            except (ImportError, AttributeError):
                continue
    return sklearn_input.resolve(module, qualname)


@TYPE_RULES.add("repair", "sklearn.base.BaseEstimator")
def repair_estimator(estimator: Any, state: Any) -> Any:
    """Add the options that an estimator from another version of scikit-learn lacks."""
    here = imported("sklearn", "__version__")
    if type(state) is not dict or (here and state.get("_sklearn_version") == here):
        return state
    added = stored_defaults(type(estimator), "sklearn")
    return {**state, **{name: added[name] for name in added if name not in state}}
