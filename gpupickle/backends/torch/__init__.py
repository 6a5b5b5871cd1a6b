"""PyTorch."""

from gpupickle.backends import accelerate  # which has rules for every module
from gpupickle.backends.torch import (
    modules,
    patches,
    plain,
    rebuilding,
    script,
    sharding,
    special_modules,
    storage,
    tensors,
    upgrades,
    weights,
)

__all__ = [
    "accelerate",
    "modules",
    "patches",
    "plain",
    "rebuilding",
    "script",
    "sharding",
    "special_modules",
    "storage",
    "tensors",
    "upgrades",
    "weights",
]
