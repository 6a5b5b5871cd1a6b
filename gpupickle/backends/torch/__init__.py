"""PyTorch. This is all that a file of mere tensors needs; `rules` brings in the rest."""

from gpupickle.backends.torch import patches, storage

__all__ = ["patches", "storage"]
