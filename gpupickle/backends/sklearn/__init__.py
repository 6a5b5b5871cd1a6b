"""scikit-learn: models that another of its releases saved."""

from gpupickle.backends import joblib  # of which it once bundled a copy
from gpupickle.backends.sklearn import names, table

__all__ = ["joblib", "names", "table"]
