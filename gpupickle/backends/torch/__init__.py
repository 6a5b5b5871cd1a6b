"""PyTorch."""

from gpupickle.backends.torch import modules, rebuilding, storage, tensors, upgrades, weights

__all__ = ["modules", "rebuilding", "storage", "tensors", "upgrades", "weights"]
