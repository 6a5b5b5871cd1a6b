"""The ``gpupickle`` command, with a module for each subcommand: it parses, calls and prints."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import gpupickle
from gpupickle.cli import check, convert, env, inspect, run, verify
from gpupickle.cli.common import INTERRUPTED, say

_COMMANDS = {
    "inspect": inspect,
    "convert": convert,
    "verify": verify,
    "check": check,
    "env": env,
    "run": run,
}
_SUMMARY = "Look inside, convert and check model files, or run a program that expects a GPU."


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(convert.with_codec(words, parser))
    if arguments.command == "run":  # the warnings and the streams are then the program's own
        return run.run(arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("always", gpupickle.GPUPickleWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            status: int = _COMMANDS[arguments.command].run(arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return INTERRUPTED
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
    return status


def _parser() -> argparse.ArgumentParser:
    firsts = [f"{name} {command.EXAMPLES[0]}" for name, command in _COMMANDS.items()]
    parser = argparse.ArgumentParser("gpupickle", **_help(_SUMMARY, firsts))
    parser.add_argument("--version", action="version", version=f"gpupickle {gpupickle.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        texts = _help(command.SUMMARY, [f"{name} {example}" for example in command.EXAMPLES])
        command.add_arguments(commands.add_parser(name, help=command.SUMMARY, **texts))
    return parser


def _help(summary: str, examples: list[str]) -> dict[str, Any]:
    epilog = "examples:" + "".join(f"\n  gpupickle {example}" for example in examples)
    layout = argparse.RawDescriptionHelpFormatter
    return {"description": summary, "epilog": epilog, "formatter_class": layout}
