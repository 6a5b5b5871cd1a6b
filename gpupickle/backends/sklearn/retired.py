"""Ways to predict that scikit-learn has dropped, and that no state of its own classes gives.

An old model that needs one becomes an instance of a subclass from here, of the same name. Saved
again, it names that subclass in `gpupickle.stored`, so these names and attributes are frozen.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sklearn
from scipy.special import expit
from sklearn import base, ensemble, linear_model, multiclass
from sklearn.utils.class_weight import compute_sample_weight

from gpupickle.format.strides import Array
from gpupickle.imports import frozen

_Base: Any = object  # so that a mixin may use what only the estimator has


class Retired(_Base):  # type: ignore[misc]
    """Predicts as the model did. To fit or clone it gives scikit-learn's own class."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sklearn_version": sklearn.__version__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k != "_sklearn_version"})

    def __sklearn_clone__(self) -> Any:
        return self._as_stock(super().__sklearn_clone__())

    def fit(self, *args: Any, **options: Any) -> Any:
        return self._as_stock(self).fit(*args, **options)

    def _as_stock(self, estimator: Any) -> Any:
        estimator.__class__ = type(self).__bases__[-1]
        return estimator


class _Logistic(Retired):
    """One class against the rest, or a softmax over two classes, as `multi_class` chose."""

    _is_softmax = False

    def predict_proba(self, X: Any) -> Any:
        if not self._is_softmax:
            return self._predict_proba_lr(X)
        doubled = 2 * self.decision_function(X)
        return expit(np.stack([-doubled, doubled], axis=1))

    def __sklearn_clone__(self) -> Any:
        return super().__sklearn_clone__() if self._is_softmax else type(self)(**self.get_params())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Fit one class against the rest, which is also all that liblinear can do."""
        fields: Any = vars(self)
        if fields.pop("_is_softmax", False) or len(classes := np.unique(y)) <= 2:
            return super().fit(X, y, sample_weight=sample_weight)
        options = {**self.get_params(), "class_weight": None}
        weights = compute_sample_weight(self.class_weight, y)
        weights = weights if sample_weight is None else weights * sample_weight
        stock = type(self).__bases__[-1]
        fitted = [vars(stock(**options).fit(X, np.ravel(y) == c, weights)) for c in classes]
        for name in [name for name in fields if name.endswith("_")]:
            del fields[name]
        for name in fitted[0].keys() & {"coef_", "intercept_", "n_iter_", "C_"}:
            fields[name] = np.concatenate([np.atleast_1d(each[name]) for each in fitted])
        for name in fitted[0].keys() & {"n_features_in_", "feature_names_in_"}:
            fields[name] = fitted[0][name]
        self.classes_ = classes
        return self


@frozen
class LogisticRegression(_Logistic, linear_model.LogisticRegression):  # type: ignore[misc]
    """As until 1.8."""


@frozen
class LogisticRegressionCV(_Logistic, linear_model.LogisticRegressionCV):  # type: ignore[misc]
    """As until 1.8."""


@frozen
class AdaBoostClassifier(Retired, ensemble.AdaBoostClassifier):  # type: ignore[misc]
    """SAMME.R, which went in 1.6, or SAMME as until 1.3.1, with no votes against a class."""

    _is_real = False

    def decision_function(self, X: Any) -> Array:
        return self._decision(sum(self._votes(X)) / self.estimator_weights_.sum())

    def staged_decision_function(self, X: Any) -> Iterator[Array]:
        total: Any = 0
        for votes, weight in zip(self._votes(X), np.cumsum(self.estimator_weights_), strict=False):
            total = total + votes
            yield self._decision(total / weight)

    def _votes(self, X: Any) -> Iterator[Any]:
        X = self._check_X(X)
        for estimator, weight in zip(self.estimators_, self.estimator_weights_, strict=False):
            if self._is_real:
                chances = estimator.predict_proba(X)
                logs = np.log(np.maximum(chances, np.finfo(chances.dtype).eps))
                yield (self.n_classes_ - 1) * (logs - logs.mean(axis=1, keepdims=True))
            else:
                yield weight * (estimator.predict(X)[:, None] == self.classes_)

    def _decision(self, votes: Array) -> Array:
        return votes[:, 1] - votes[:, 0] if self.n_classes_ == 2 else votes


@frozen
class OneVsRestClassifier(Retired, multiclass.OneVsRestClassifier):  # type: ignore[misc]
    """Of classes that tie, the last one wins, as until 1.8."""

    def predict(self, X: Any) -> Any:
        scores = [multiclass._predict_binary(each, X) for each in reversed(self.estimators_)]
        return self.classes_[::-1][np.argmax(scores, axis=0)]


@frozen
class CalibratedScores(base.ClassifierMixin, base.BaseEstimator):  # type: ignore[misc]
    """Gives a calibrator the scores that it was fitted on until 1.10, and not their logits."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @property
    def classes_(self) -> Any:
        return self.estimator.classes_

    def decision_function(self, X: Any) -> Any:
        if hasattr(self.estimator, "decision_function"):
            return self.estimator.decision_function(X)
        chances = self.estimator.predict_proba(X)
        return chances[:, 1] if chances.shape[1] == 2 else chances
