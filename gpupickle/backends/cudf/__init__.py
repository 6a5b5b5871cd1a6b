"""cuDF, whose frames, series and indexes load as pandas' where it cannot run."""

from gpupickle.backends.cudf import loading

__all__ = ["loading"]
