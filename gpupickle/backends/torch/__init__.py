"""PyTorch."""

from gpupickle.backends import accelerate  # which has rules for every module
from gpupickle.backends.torch import (
    modules,
    patches,
    rebuilding,
    script,
    storage,
    tensors,
    upgrades,
    weights,
)

__all__ = [
    "accelerate",
    "modules",
    "patches",
    "rebuilding",
    "script",
    "storage",
    "tensors",
    "upgrades",
    "weights",
]
