"""Ways in which cuML predicts, and that no state of scikit-learn's classes gives.

A twin that needs one is an instance of a subclass from here, of the same name. Saved again, it
names that subclass in `gpupickle.stored`, so these names and attributes are frozen.
"""

import math
from typing import Any

import numpy as np
from scipy.sparse import issparse
from scipy.special import log_softmax
from sklearn import decomposition, svm

from gpupickle.backends.sklearn.retired import Retired
from gpupickle.imports import frozen


@frozen
class PCA(Retired, decomposition.PCA):  # type: ignore[misc]
    """Whitens dense rows by their number in each call, and not by the number that was fitted."""

    def transform(self, X: Any) -> Any:
        return super().transform(X) * self._scale(X)

    def inverse_transform(self, X: Any) -> Any:
        scale = self._scale(X)
        return super().inverse_transform(np.asarray(X) * (scale and 1 / scale))

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        return self._as_stock(self).fit_transform(X, y)

    def _scale(self, X: Any) -> float:
        is_by_call = self.whiten and not issparse(X)
        return math.sqrt((len(X) - 1) / (self.n_samples_ - 1)) if is_by_call else 1.0


@frozen
class LinearSVC(Retired, svm.LinearSVC):  # type: ignore[misc]
    """Has probabilities: the softmax of its scores, each with a slope and an offset."""

    _predicts_by_chances = False

    def predict(self, X: Any) -> Any:
        if not self._predicts_by_chances:
            return super().predict(X)
        return self.classes_[self.predict_log_proba(X).argmax(axis=1)]

    def predict_proba(self, X: Any) -> Any:
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Any:
        scores = self.decision_function(X) * self._slopes + self._offsets
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        return log_softmax(scores, axis=1)
