"""The ``gpupickle`` command. It parses, calls the library and prints."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gpupickle
from gpupickle.cli.arguments import parser
from gpupickle.cli.report import printable, show
from gpupickle.errors import GPUPickleError, OptionError

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    command = {"inspect": _inspect, "convert": _convert, "verify": _verify}[arguments.command]
    with warnings.catch_warnings():
        warnings.simplefilter("always", gpupickle.GPUPickleWarning)
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            status = command(arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return _INTERRUPTED
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
    return status


def _say(message: str) -> None:
    print("gpupickle:", "\n  ".join(map(printable, message.split("\n"))), file=sys.stderr)


def _each(files: Sequence[str], action: Callable[[str], None]) -> int:
    """One file's failure does not keep the others from being seen to."""
    status = 0
    for file in files:
        try:
            action(file)
        except BrokenPipeError:
            raise
        except (GPUPickleError, OSError, ImportError, MemoryError) as error:
            _say(f"error: {error or type(error).__name__}")
            status = max(status, _MISUSED if isinstance(error, OptionError) else _FAILED)
    return status


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"storage_options": arguments.storage_options, "limits": dict(arguments.limit)}


def _inspect(arguments: argparse.Namespace) -> int:
    reports = []

    def inspect(file: str) -> None:
        reports.append(gpupickle.inspect(file, **_options(arguments)))
        if not arguments.json:
            show(reports[-1], whole=arguments.all, first=len(reports) == 1)

    status = _each(arguments.files, inspect)
    if arguments.json and reports:
        print(json.dumps(reports if len(arguments.files) > 1 else reports[0], indent=2))
    return status


def _convert(arguments: argparse.Namespace) -> int:
    names = ("unwrap", "compress", "force", "keras", "architecture")
    options = {name: getattr(arguments, name) for name in names} | _options(arguments)
    options |= {"rename": dict(arguments.rename), "progress": sys.stderr.isatty()}

    def convert(src: str) -> None:
        gpupickle.convert(src, arguments.dst, **options)
        print(f"wrote {printable(arguments.dst)}")

    return _each([arguments.src], convert)


def _verify(arguments: argparse.Namespace) -> int:
    def verify(file: str) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has no checksums")
            kinds = gpupickle.verify(file, progress=sys.stderr.isatty(), **_options(arguments))
        unchecked = "well-formed, but this format has no checksums"
        print(f"{printable(file)}: " + (f"ok ({', '.join(kinds)})" if kinds else unchecked))

    return _each(arguments.files, verify)
