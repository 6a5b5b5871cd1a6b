"""Theano, with both of its GPU backends, and Lasagne and nolearn on top of it."""

from gpupickle.backends.theano import archives, arrays, functions, graphs, nets

__all__ = ["archives", "arrays", "functions", "graphs", "nets"]
