"""Try a file in another process, which sees no GPU."""

from gpupickle.tools.checking.api import check

__all__ = ["check"]
