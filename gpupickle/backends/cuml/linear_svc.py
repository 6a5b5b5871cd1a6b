"""The probabilities of cuML's `LinearSVC`, which no state of scikit-learn's class gives.

Saved again, a twin names this subclass in `gpupickle.stored`, so its attributes are frozen.
"""

from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn import svm

from gpupickle.backends.sklearn.retired import Retired
from gpupickle.imports import frozen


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
