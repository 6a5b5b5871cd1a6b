"""PyTorch."""

from gpupickle.backends.torch import modules, storage, tensors, weights

__all__ = ["modules", "storage", "tensors", "weights"]
