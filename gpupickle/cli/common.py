"""What the commands share: options for reading a file, and how results are printed."""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from gpupickle.errors import GPUPickleError, OptionError

# The arguments that several commands take.


def pair(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"expected two parts joined by '=', not {text!r}")
    return old, new


def _limit(text: str) -> tuple[str, int]:
    name, value = pair(text)
    return name, int(value)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec")
    parser.add_argument(
        "--limit",
        type=_limit,
        action="append",
        default=[],
        metavar="NAME=N",
        help="set nesting, decompressed_bytes or opcodes",
    )


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"storage_options": arguments.storage_options, "limits": dict(arguments.limit)}


# What the commands share: their exit statuses, and printing text that came from a file.

FAILED, MISUSED, INTERRUPTED = 1, 2, 130

_WIDTH = 80
_LABEL = 10


def printable(text: object) -> str:
    """Escape whatever a terminal would act on or cannot show."""
    safe = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    print("gpupickle:", "\n  ".join(map(printable, message.split("\n"))), file=sys.stderr)


def width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH


def field(label: str, *paragraphs: str) -> None:
    """Print text beside a label. Lines break only at spaces, so that a name can be copied."""
    room = max(width() - _LABEL, _LABEL)
    for paragraph in map(printable, paragraphs):
        for line in textwrap.wrap(paragraph, room, break_long_words=False, break_on_hyphens=False):
            print(f"{label:{_LABEL}}{line}")
            label = ""


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print names and their figures. A name that is too long for its column gets a line."""
    cells = [list(map(printable, row)) for row in (titles, *rows)]
    sizes = [max(map(len, column)) for column in list(zip(*cells, strict=True))[1:]]
    room = width() - sum(size + 2 for size in sizes)
    first = max((len(row[0]) for row in cells if len(row[0]) <= room), default=0)
    for name, *figures in cells:
        if len(name) > first:
            print(name)
            name = ""
        print(name.ljust(first), *map(str.rjust, figures, sizes), sep="  ")


def for_each_file(files: Sequence[str], action: Callable[[str], None]) -> int:
    """Run `action` on each file, even after one has failed. Returns the exit status."""
    status = 0
    for file in files:
        try:
            action(file)
        except BrokenPipeError:
            raise
        except (GPUPickleError, OSError, ImportError, MemoryError) as error:
            say(f"error: {error or type(error).__name__}")
            status = max(status, MISUSED if isinstance(error, OptionError) else FAILED)
    return status
