"""Theano, with both of its GPU backends."""

from gpupickle.backends.theano import arrays

__all__ = ["arrays"]
