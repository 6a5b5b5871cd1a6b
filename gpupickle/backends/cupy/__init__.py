"""CuPy."""

from gpupickle.backends.cupy import arrays, sparse

__all__ = ["arrays", "sparse"]
