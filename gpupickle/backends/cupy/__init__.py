"""CuPy."""

from gpupickle.backends.cupy import arrays, patches, sparse, standin

__all__ = ["arrays", "patches", "sparse", "standin"]
