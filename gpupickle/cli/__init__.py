"""The command, with a module for each subcommand."""

from gpupickle.cli.commands import main

__all__ = ["main"]
