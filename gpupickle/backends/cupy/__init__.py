"""CuPy."""

from gpupickle.backends.cupy import arrays, patches, sparse

__all__ = ["arrays", "patches", "sparse"]
