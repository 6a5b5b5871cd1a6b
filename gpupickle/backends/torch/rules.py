"""Import every module that has rules for torch's types and names."""

from gpupickle.backends import accelerate  # which has rules for every module
from gpupickle.backends.torch import (
    modules,
    rebuilding,
    script,
    tensors,
    upgrades,
    weights,
)

__all__ = [
    "accelerate",
    "modules",
    "rebuilding",
    "script",
    "tensors",
    "upgrades",
    "weights",
]
