"""Lightning, under each of its names."""

from gpupickle.backends.lightning import trainer

__all__ = ["trainer"]
