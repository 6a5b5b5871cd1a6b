"""``gpupickle env``."""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
from typing import Any

from gpupickle.cli import check
from gpupickle.cli.common import FAILED, field, for_each_file, printable
from gpupickle.imports import ours

SUMMARY = "build the environment that wrote a file, and check it there; this runs the file's code"
EXAMPLES = ["model.pkl model-env", "model.joblib model-env --json"]

_TORCH_BUILDS = {"cpu": "its build for the CPU", "auto": "its build for the GPU that is here"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a path or a URL")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    report: dict[str, Any] = {}

    def show_plan(plan: Any) -> None:
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            _show_plan(plan)

    def build(file: str) -> None:
        report.update(ours("checking.environment.build")(file, arguments.folder, show_plan))
        if arguments.json:
            print(json.dumps(report, indent=2))
        else:
            check.show(report["check"])
            _show_use(report)

    return for_each_file([arguments.file], build) or (0 if report["ok"] else FAILED)


def _show_plan(plan: Any) -> None:
    requirements = " ".join(plan.requirements())
    field("install", f"Python {plan.python}", requirements)
    field("", "and a copy of this gpupickle" if plan.has_gpupickle else "")
    if "torch" in requirements:
        field("torch", _TORCH_BUILDS.get(plan.torch_build, plan.torch_build))
    if len(plan.guesses) > 1:
        fitting = f"{plan.guesses[0]} to {plan.guesses[-1]}"
        field("guessed", f"the file does not say which transformers wrote it: {fitting} fit")
    if plan.left_out:
        field("left out", f"{', '.join(plan.left_out)}, since there is no GPU here")
    if plan.unknown:
        field("unknown", f"the file does not say what provides {', '.join(plan.unknown)}")
    print(flush=True)


def _show_use(report: dict[str, Any]) -> None:
    python, scripts = report["interpreter"], os.path.dirname(report["interpreter"])
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    activate = [*(["source"] if os.name != "nt" else []), os.path.join(scripts, "activate")]
    print(f"\nTo use it, call {report['check']['loader']}.load in a script, and run that with")
    print(f"  {printable(join([python]))} script.py\nor first make that the shell's Python:")
    print(f"  {printable(join(activate))}")
