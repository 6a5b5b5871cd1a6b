"""`PortableNet`, which files name by this package."""

from gpupickle.mixin.net import PortableNet

__all__ = ["PortableNet"]
