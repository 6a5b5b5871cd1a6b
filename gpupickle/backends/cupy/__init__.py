"""CuPy."""

from gpupickle.backends.cupy import arrays, patches, redirect, sparse

__all__ = ["arrays", "patches", "redirect", "sparse"]
