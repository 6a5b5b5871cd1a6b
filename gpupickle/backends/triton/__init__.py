"""Triton."""

from gpupickle.backends.triton import patches, saved

__all__ = ["patches", "saved"]
