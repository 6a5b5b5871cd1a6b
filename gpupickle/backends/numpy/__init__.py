"""NumPy."""

from gpupickle.backends.numpy import loading, saving, weights

__all__ = ["loading", "saving", "weights"]
