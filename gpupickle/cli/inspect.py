"""``gpupickle inspect``."""

import argparse
import json
import sys
from collections import defaultdict
from typing import Any

import gpupickle
from gpupickle.cli.common import (
    add_reading_options,
    field,
    for_each_file,
    printable,
    reading_options,
    table,
)
from gpupickle.errors import shortened
from gpupickle.inspecting.kinds import CODE, MODULE, NATIVE, NESTED, SETTING

SUMMARY = "list what a file holds and needs"
EXAMPLES = ["model.pkl", "--json s3://bucket/model.pt"]

_SHORT_TABLE = 12
_SHORT_LIST = 4
_NEEDS = {
    SETTING: "{path} = {what}",
    MODULE: "{path} uses {what}",
    CODE: "{path} has stored code that names {what}",
    NESTED: "{path} is a nested file with arrays on {what}",
    NATIVE: "{path} is native data that names {what}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a path or a URL")
    parser.add_argument("--all", action="store_true", help="list every array and name")
    parser.add_argument("--source", action="store_true", help="print only the stored code")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    reports = []

    def inspect(file: str) -> None:
        reports.append(gpupickle.inspect(file, **reading_options(arguments)))
        if not arguments.json:
            if len(reports) > 1:
                print()
            if arguments.source:
                _show_source(reports[-1]["code"])
            else:
                _show(reports[-1], whole=arguments.all)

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


def _shortened(items: list[str], whole: bool, most: int = _SHORT_LIST) -> list[str]:
    return items if whole or len(items) <= most + 1 else shortened(items, most)


def _show(report: dict[str, Any], *, whole: bool) -> None:
    _show_summary(report, whole)
    arrays = report["arrays"]
    if len(arrays) > _SHORT_TABLE:
        _show_parts(report["summary"], whole)
    if arrays and (whole or len(arrays) <= _SHORT_TABLE):
        _show_arrays(arrays)
    if arrays:
        print()
    _show_needs(report, whole)


def _show_summary(report: dict[str, Any], whole: bool) -> None:
    summary = report["summary"]
    size = "" if report["bytes"] is None else f" ({_size(report['bytes'])})"
    count = f", {report['objects']} objects" if report["objects"] > 1 else ""
    keys = ", ".join(_shortened(summary["keys"], whole, _SHORT_TABLE))
    is_flat = bool(report["arrays"]) and len(report["arrays"]) == len(summary["keys"])
    if is_flat and summary["keys"] == [row["name"] for row in report["arrays"]]:
        keys = f"{len(summary['keys'])} array{'s' * (len(summary['keys']) > 1)}"
    values = [f"{name}={_brief(value)}" for name, value in summary["scalars"].items()]
    field("file", report["file"] + size)
    field("holds", summary["class"] + (f" of {keys}" if keys else ""))
    field("values", ", ".join(_shortened(values, whole, _SHORT_TABLE)))
    field("container", " > ".join(report["containers"]) + count)
    field("writer", ", ".join(f"{name} {version}" for name, version in report["writer"].items()))


def _brief(value: Any) -> str:
    return f"{value:.6g}" if type(value) is float else repr(value)


def _show_parts(summary: dict[str, Any], whole: bool) -> None:
    parts = summary["parts"]
    largest = sorted(range(len(parts)), key=lambda number: -parts[number]["bytes"])
    shown = parts if whole else [parts[number] for number in sorted(largest[:_SHORT_TABLE])]
    rows = [
        (part["name"], f"{part['arrays']:,}", f"{part['parameters']:,}", _size(part["bytes"]))
        for part in shown
    ]
    print()
    table(("part", "arrays", "parameters", "size"), rows)
    if len(shown) < len(parts):
        print(f"and {len(parts) - len(shown)} more, none of them larger")


def _show_arrays(arrays: list[dict[str, Any]]) -> None:
    rows = [
        (
            row["name"] + (f" (tied to {row['tied_to']})" if row["tied_to"] else ""),
            "x".join(map(str, row["shape"])) or "scalar",
            row["dtype"],
            _size(row["bytes"]),
            row["device"],
        )
        for row in arrays
    ]
    print()
    table(("name", "shape", "dtype", "size", "device"), rows)


def _show_needs(report: dict[str, Any], whole: bool) -> None:
    count, parameters = len(report["arrays"]), report["summary"]["total"]["parameters"]
    totals = ", ".join(f"{_size(n)} on {device}" for device, n in report["devices"].items())
    hint = "--all lists them" if count > _SHORT_TABLE and not whole else ""
    field("arrays", f"{count}, of {parameters:,} parameters: {totals}" if count else "none", hint)
    stored = tuple(f"{module}." for module in report["stored_modules"])
    names = [name for name in (*report["needs"], *report["imports"]) if not name.startswith(stored)]
    missing = report["missing"]
    if whole:
        field("needs", ", ".join(name for name in names if name not in missing))
    else:
        packages = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
        field("needs", ", ".join(sorted(packages)))
    field("missing", _by_package(missing, whole))
    field("runs code", _by_package([n for n in report["unsafe"] if n not in missing], whole))
    _show_code(report, whole)
    needs = [_NEEDS[need["kind"]].format(**need) for need in report["may_need_gpu"]]
    field(
        "may need", *(["a GPU, because", *_shortened(needs, whole, _SHORT_TABLE)] if needs else [])
    )
    field("example", f"a call of {report['example']}" if report["example"] else "")
    field("verdict", *report["verdict"].replace("; ", ";\n").split("\n"))


def _show_code(report: dict[str, Any], whole: bool) -> None:
    largest_first = sorted(report["globals"], key=lambda row: -row["bytes"])
    rows = {
        "code": list(dict.fromkeys(row["name"] for row in report["code"])),
        "globals": [f"{row['name']} ({_size(row['bytes'])})" for row in largest_first],
        "left out": [f"{row['name']} {row['why']}" for row in report["left_behind"]],
    }
    for label, items in rows.items():
        field(label, ", ".join(_shortened(items, whole, _SHORT_TABLE)))


def _show_source(functions: list[dict[str, Any]]) -> None:
    for row in functions:
        place = f"{row['file']}, line {row['line']}" if row["source"] else "stored as bytecode"
        for line in f"# {row['name']} ({place})", *(row["source"] or "").split("\n"), "":
            print(printable(line.expandtabs()))


def _by_package(names: list[str], whole: bool) -> str:
    """List some names, with a count in place of each package that has many."""
    groups = defaultdict(list)
    for name in names:
        groups[name.partition(".")[0]].append(name)
    return ", ".join(
        ", ".join(group)
        if whole or len(group) <= _SHORT_LIST
        else f"{len(group)} names of {package}"
        for package, group in groups.items()
    )
