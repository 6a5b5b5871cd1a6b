"""Theano, with both of its GPU backends, and Lasagne and nolearn on top of it."""

from gpupickle.backends.theano import arrays, functions, graphs, nets

__all__ = ["arrays", "functions", "graphs", "nets"]
