"""From a file to an object. Old files may name these three by this module."""

from gpupickle.loading.api import Unpickler, load, loads

__all__ = ["Unpickler", "load", "loads"]
