"""What has become of the classes and functions that other releases of scikit-learn pickled."""

import re
from typing import Any

from gpupickle.backends.sklearn import hooks, trees
from gpupickle.imports import exists, import_name
from gpupickle.objects.stubs import make_stub
from gpupickle.registry import BACKENDS, NAME_RULES, Placeholder
from gpupickle.unpickling.session import current_session

_METRICS = "sklearn.metrics._dist_metrics"
_LOSSES = "sklearn._loss._loss"
_SCORERS = "sklearn.metrics._scorer"

# A pattern for a dotted name, and the other name that it may have here.
_MOVED = {
    r"_loss\.(.*Cy\w+)": rf"{_LOSSES}.\1",  # as 1.4 to 1.6 were compiled
    r"sklearn\.\w+\._dist_metrics\.(\w+Distance)": rf"{_METRICS}.\g<1>64",
    rf"({_METRICS}\.\w+Distance)64": r"\1",
    r"sklearn\.neighbors\._dist_metrics\.newObj": f"{_METRICS}.newObj",
    r"sklearn\.utils\._bunch\.Bunch": "sklearn.utils.Bunch",
    r"sklearn\.model_selection\._classification_threshold\.(_CurveScorer)": rf"{_SCORERS}.\1",
}
# The objects that their holders' rows make anew, or drop.
_OBSOLETE = r"""(?x) sklearn\.(
    ensemble\._gb_losses | ensemble\._hist_gradient_boosting\.loss | _loss\.glm_distribution
    | linear_model\._glm\.link | linear_model\._sgd_fast )\.\w+"""


class _PredictScorer(Placeholder):
    """Until 1.4 there was a class of scorer for each method that is scored."""

    method: Any = "predict"

    def finish(self, state: dict[str, Any]) -> Any:
        function, sign, options = state["_score_func"], state["_sign"], state["_kwargs"]
        return import_name(_SCORERS, "_Scorer")(function, sign, options, self.method)


class _ProbaScorer(_PredictScorer):
    method = "predict_proba"


class _ThresholdScorer(_PredictScorer):
    method = "decision_function", "predict_proba"


class _RemainderColumns(Placeholder):
    """A list that warned, in 1.5 and 1.6, when it was read."""

    def finish(self, state: dict[str, Any]) -> Any:
        return state["data"]


class _Results(dict[str, Any]):
    """A dict that warned, until 1.2, of some keys. It is saved again as a plain one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _compiled_loss(cls: type, checksum: int, fields: tuple[Any, ...]) -> Any:
    """Make a loss that Cython's own function used to make. Its fields are its arguments."""
    return current_session().call(cls, fields)


_REPLACED: dict[str, Any] = {
    rf"{_SCORERS}\._PredictScorer": lambda: _PredictScorer,
    rf"{_SCORERS}\._ProbaScorer": lambda: _ProbaScorer,
    rf"{_SCORERS}\._ThresholdScorer": lambda: _ThresholdScorer,
    rf"{_SCORERS}\._passthrough_scorer": lambda: import_name(_SCORERS, "_PassthroughScorer")(None),
    r"sklearn\.compose\._column_transformer\._RemainderColsList": lambda: _RemainderColumns,
    r"sklearn\.covariance\._graph_lasso\._DictWithDeprecatedKeys": lambda: _Results,
    rf"{_LOSSES}\.__pyx_unpickle_Cy\w+": lambda: _compiled_loss,
}

NAME_RULES.add("check_call", f"{_SCORERS}._passthrough_scorer")(lambda *_: False)


@BACKENDS.add("resolve", "sklearn", "_loss")
def resolve(module: str, qualname: str) -> Any:
    """Find what takes the place of a name that the installed release lacks."""
    session, name = current_session(), f"{module}.{qualname}"
    names = session.names
    if (kept := hooks.resolve(module, qualname)) is not NotImplemented:
        return kept
    if session.is_lazy and any(re.fullmatch(p, name) for p in (*_MOVED, _OBSOLETE, *_REPLACED)):
        return make_stub(module, qualname)  # which a report is not to list as missing
    if not names.can_import("sklearn"):
        return NotImplemented
    for pattern, template in _MOVED.items():
        if (match := re.fullmatch(pattern, name)) and not _exists(module, qualname):
            new_module, _, new_qualname = match.expand(template).rpartition(".")
            if _exists(new_module, new_qualname) or module == "_loss":
                return names.find(new_module, new_qualname)
    if re.fullmatch(_OBSOLETE, name) and not _exists(module, qualname):
        return make_stub(module, qualname)
    if names.may_import(module, qualname):
        if name == f"{trees.MODULE}.Tree" and trees.has_categories():
            return trees.empty_tree
        for pattern, replacement in _REPLACED.items():
            if re.fullmatch(pattern, name) and not _exists(module, qualname):
                return replacement()
    return _made_private(module, qualname) if session.runs_code else NotImplemented


def _exists(module: str, qualname: str) -> bool:
    return module != "_loss" and exists(module, qualname)  # which may be anyone's module


def _made_private(module: str, qualname: str) -> Any:
    """Find a class whose module was made private in 0.22, as most were."""
    package, _, last = module.rpartition(".")
    if "." in package and not _exists(module, qualname):
        for candidate in f"{package}._{last}", package:
            if _exists(candidate, qualname):
                return import_name(candidate, qualname)
    return NotImplemented
