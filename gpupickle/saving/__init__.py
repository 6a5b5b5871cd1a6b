"""From an object to a file. Old files may name these three by this module."""

from gpupickle.saving.api import Pickler, dump, dumps

__all__ = ["Pickler", "dump", "dumps"]
