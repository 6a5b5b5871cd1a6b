"""The arguments that several commands take."""

import argparse
import json
from typing import Any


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
