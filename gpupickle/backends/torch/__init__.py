"""PyTorch."""

from gpupickle.backends.torch import (
    files,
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
    "files",
    "modules",
    "patches",
    "rebuilding",
    "sharding",
    "storage",
    "tensors",
    "upgrades",
    "weights",
]
