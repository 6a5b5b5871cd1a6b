"""cuML, whose estimators load as scikit-learn's where it cannot run."""

from gpupickle.backends.cuml import loading

__all__ = ["loading"]
