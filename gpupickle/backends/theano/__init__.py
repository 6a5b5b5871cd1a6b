"""Theano, with both of its GPU backends, and Lasagne and nolearn on top of it."""

from gpupickle.backends.theano import arrays, graphs, nets

__all__ = ["arrays", "graphs", "nets"]
