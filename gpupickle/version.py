"""The version, apart so that any module and the build can read it."""

__version__ = "0.3.0"
