"""``gpupickle inspect``."""

import argparse
import json
import sys
from typing import Any

import gpupickle
from gpupickle.cli.arguments import add_reading_options, reading_options
from gpupickle.cli.output import for_each_file, printable

SUMMARY = "list what a file holds and needs"
EXAMPLES = ["model.pkl", "--json s3://bucket/model.pt"]

_SHORT_TABLE = 12
_SHORT_LIST = 4
_WIDTH = 80
_LABEL = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a path or a URL")
    parser.add_argument("--all", action="store_true", help="list every array and name")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    reports = []

    def inspect(file: str) -> None:
        reports.append(gpupickle.inspect(file, **reading_options(arguments)))
        if not arguments.json:
            _show(reports[-1], whole=arguments.all, first=len(reports) == 1)

    status = for_each_file(arguments.files, inspect)
    if arguments.json and reports:
        print(json.dumps(reports if len(arguments.files) > 1 else reports[0], indent=2))
    return status


def _size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{unit != 'B':d}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def _listed(names: list[str], whole: bool) -> str:
    more = 0 if whole else len(names) - _SHORT_LIST
    return ", ".join(names if more <= 0 else [*names[:_SHORT_LIST], f"and {more} more"])


def _show(report: dict[str, Any], *, whole: bool, first: bool) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else _WIDTH

    def emit(*things: Any) -> None:
        with console.capture() as captured:
            console.print(*things)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))

    def fields(*rows: tuple[str, str]) -> None:
        grid = Table.grid(Column(style="bold", width=_LABEL), Column(overflow="fold"))
        for label, value in rows:
            if value:
                grid.add_row(label, Text(printable(value)))
        emit(grid)

    if not first:
        print()
    size = "" if report["bytes"] is None else f" ({_size(report['bytes'])})"
    count = f", {report['objects']} objects" if report["objects"] > 1 else ""
    fields(
        ("file", report["file"] + size),
        ("container", " > ".join(report["containers"]) + count),
        ("writer", ", ".join(f"{name} {version}" for name, version in report["writer"].items())),
    )
    arrays = report["arrays"]
    shown = arrays if whole else arrays[:_SHORT_TABLE]
    table = Table(Column("name", overflow="fold"), box=None, pad_edge=False)
    for title in "shape", "dtype", "size", "device":
        side: Any = "right" if title == "size" else "left"
        table.add_column(title, justify=side, overflow="fold", max_width=20)
    for row in shown:
        name = row["name"] + (f" (tied to {row['tied_to']})" if row["tied_to"] else "")
        shape = "x".join(map(str, row["shape"])) or "scalar"
        cells = name, shape, row["dtype"], _size(row["bytes"]), row["device"]
        table.add_row(*(Text(printable(cell)) for cell in cells))
    if shown:
        emit("", table)
        more = len(arrays) - len(shown)
        print(f"and {more} more; --all lists them\n" if more else "")
    totals = ", ".join(f"{_size(n)} on {device}" for device, n in report["devices"].items())
    modules = sorted({name.partition(".")[0] for name in report["names"]} - sys.stdlib_module_names)
    fields(
        ("arrays", f"{len(arrays)}: {totals}" if arrays else "none"),
        ("needs", _listed(report["names"] if whole else modules, whole)),
        ("missing", _listed(report["missing"], whole)),
        ("runs code", _listed(report["unsafe"], whole)),
        ("verdict", report["verdict"]),
    )
