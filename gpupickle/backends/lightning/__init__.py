"""Lightning, under each of its names."""

from gpupickle.backends.lightning import redirect, trainer

__all__ = ["redirect", "trainer"]
