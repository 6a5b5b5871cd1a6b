"""PyTorch."""

from gpupickle.backends.torch import (
    modules,
    patches,
    rebuilding,
    sharding,
    storage,
    tensors,
    upgrades,
    weights,
)

__all__ = [
    "modules",
    "patches",
    "rebuilding",
    "sharding",
    "storage",
    "tensors",
    "upgrades",
    "weights",
]
