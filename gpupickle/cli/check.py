"""``gpupickle check``."""

import argparse
import json
from typing import Any

import gpupickle
from gpupickle.cli.common import FAILED, field, for_each_file, printable
from gpupickle.errors import shortened

SUMMARY = "load a file without a GPU and replay its example; this runs the file's code"
EXAMPLES = ["model.pkl", "model.pkl --python server/bin/python --json"]

_SHORT_LIST = 8
_LOG_LINES = 12
_MENDS = {
    True: "--redirect mends it: load the file with redirect=True",
    False: "--redirect does not mend it",
    None: "--redirect was not tried, since it needs a gpupickle there that has it",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a path or a URL")
    parser.add_argument("--python", metavar="PATH", help="the interpreter to try it with")
    parser.add_argument("--rtol", type=float, help="the relative tolerance; by default the dtype's")
    parser.add_argument("--atol", type=float, help="the absolute tolerance")
    parser.add_argument(
        "--redirect", action=argparse.BooleanOptionalAction, help="load with redirect=True or False"
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(arguments: argparse.Namespace) -> int:
    report: dict[str, Any] = {}

    def check(file: str) -> None:
        names = "python", "redirect", "rtol", "atol"
        report.update(gpupickle.check(file, **{name: getattr(arguments, name) for name in names}))
        if arguments.json:
            print(json.dumps(report, indent=2))
        else:
            show(report)

    return for_each_file([arguments.file], check) or (0 if report["ok"] else FAILED)


def show(report: dict[str, Any]) -> None:
    versions = report["python"]
    field("file", report["file"])
    written = f"; the writer had {versions['writer']}" if _is_other_python(versions) else ""
    field("python", f"{versions['here'] or 'unknown'} at {report['interpreter']}{written}")
    if report["loader"] != "gpupickle":
        field("loader", f"plain {report['loader']}.load, since that interpreter has no gpupickle")
    _show_outputs(report)
    if report["failure"]:
        _show_failure(report["failure"])
        if report["failure"]["asks_for_gpu"] and not report["redirect"]:
            field("redirect", _MENDS[report["redirect_mends"]])
    _show_needs(report)
    how = " with redirect" if report["redirect"] else ""
    field("verdict", f"{'passed' if report['ok'] else 'FAILED'}{how}: {report['verdict']}")


def _is_other_python(versions: dict[str, str | None]) -> bool:
    return len({version.rpartition(".")[0] for version in versions.values() if version}) > 1


def _show_outputs(report: dict[str, Any]) -> None:
    field("outputs", *shortened(report["mismatches"], _SHORT_LIST))
    if report["difference"]:
        shown = {k: f"{v:.6g}" if type(v) is float else v for k, v in report["difference"].items()}
        field(
            "largest",
            "difference {size} at {at}, which was {expected} and is {found}".format(**shown),
            "(rtol {rtol:.2g}, atol {atol:.2g})".format(**report["difference"]),
        )


def _show_failure(failure: dict[str, Any]) -> None:
    field(failure["kind"], *failure["message"].splitlines())
    if line := failure["line"]:
        deed = " asked for a GPU" if failure["asks_for_gpu"] else ""
        field(
            "at", f"{line['file']}:{line['line']} in {line['function']}{deed}", line["code"] or ""
        )
    field("printed", *failure["log"].strip().splitlines()[-_LOG_LINES:])


def _show_needs(report: dict[str, Any]) -> None:
    rows = report["distributions"]
    absent = [row["name"] or row["module"] for row in rows if row["status"] == "absent"]
    differing = [row for row in rows if row["status"] == "differs"]
    field("absent", ", ".join(absent))
    field("differs", *("{name} was {writer}, and is {here} here".format(**r) for r in differing))
    field("local", *map(_local, report["local_modules"]))
    for python in dict.fromkeys(report["bytecode"].values()):
        names = [name for name, its in report["bytecode"].items() if its == python]
        field("bytecode", f"only {python} runs {', '.join(names)}")
    if rows:
        print("\n# requirements")
    for line, row in zip(report["requirements"], rows, strict=True):
        remark = f"  # {'as here; ' * ('==' in line)}the writer's is not recorded"
        print(printable(line) + ("" if row["writer"] or line.startswith("#") else remark))
    print()


def _local(row: dict[str, Any]) -> str:
    if row["file"]:
        return f"{row['module']} ({row['file']}) is not installed, so it must be shipped too"
    return f"{row['module']} would not ship: install it, or put its folder on PYTHONPATH"
