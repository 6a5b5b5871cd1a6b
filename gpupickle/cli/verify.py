"""``gpupickle verify``."""

import argparse
import sys
import warnings

import gpupickle
from gpupickle.cli.common import add_reading_options, for_each_file, printable, reading_options

SUMMARY = "test every checksum in a file"
EXAMPLES = ["checkpoints/*.pkl"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a file or a folder: a path or a URL"
    )
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    def verify(file: str) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has no checksums")
            kinds = gpupickle.verify(
                file, progress=sys.stderr.isatty(), **reading_options(arguments)
            )
        unchecked = "well-formed, but this format has no checksums"
        print(f"{printable(file)}: " + (f"ok ({', '.join(kinds)})" if kinds else unchecked))

    return for_each_file(arguments.files, verify)
