"""CuPy."""

from gpupickle.backends.cupy import arrays, standin

__all__ = ["arrays", "standin"]
