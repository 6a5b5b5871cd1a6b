"""Say how the process of `check` failed, and at which line of the user's code."""

import linecache
import re
import signal
from collections.abc import Callable
from typing import Any

from gpupickle.imports import is_third_party
from gpupickle.registry import has_backend
from gpupickle.tools.checking.process import Facts

TIMEOUT_VARIABLE = "GPUPICKLE_CHECK_TIMEOUT"

_GPU = re.compile(r"cuda|cupy|nvidia|cudnn|cublas|nccl|(?<![a-z])gpu(?!pickle)", re.IGNORECASE)
_FAULT_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)  # faulthandler's


def failure_of(facts: Facts, timeout: float, is_users: Callable[[str], bool]) -> Any:
    """Describe what went wrong, or return None."""
    stage = "call" if "method" in facts else "arguments" if facts.get("loaded") else "load"
    if errors := facts.get("errors"):
        return {"stage": stage, "kind": "error", **_of_errors(errors, is_users)}
    if facts.get("finished"):
        return None
    if facts["seconds"] >= timeout:
        kind = "hang"
        message = f"it was stopped after {timeout:g} seconds; {TIMEOUT_VARIABLE} sets that limit"
    else:
        kind, message = "crash", f"the process {_ending(facts['status'])}"
    return {
        "stage": stage if "python" in facts else "start",
        "kind": kind,
        "message": message,
        "line": _last_line(facts["log"]),
        "asks_for_gpu": False,
        "log": facts["log"],
    }


def _of_errors(errors: list[dict[str, Any]], is_users: Callable[[str], bool]) -> dict[str, Any]:
    def rank(frame: dict[str, Any]) -> int:
        package = frame["module"].partition(".")[0]
        if package == "_gpupickle_replay" or not (is_third_party(package) or is_users(package)):
            return 0
        return 3 if is_users(package) else 1 if has_backend(package) else 2

    frames = [frame for error in errors for frame in error["frames"] if rank(frame)]
    line: Any = max(reversed(frames), key=rank, default=None)
    if line and line["file"].startswith("<"):
        line["file"] = f"<stored code of {line['module']}>"
    # The first error of a load repeats its cause, among names of files and lists of versions.
    evidence = [error["message"] for error in errors[1:] or errors]
    evidence += [frame["code"] or "" for frame in frames if frame is line or frame is frames[-1]]
    return {
        "message": f"{errors[0]['type']}: {errors[0]['message']}".removesuffix(": "),
        "line": line and {key: line[key] for key in ("file", "line", "function", "code")},
        "asks_for_gpu": any(map(_GPU.search, evidence)),
        "log": "",
    }


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status} before it had finished"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _last_line(log: str) -> dict[str, Any] | None:
    """Where the main thread was, which faulthandler lists last, innermost frame first."""
    match = _FAULT_FRAME.search(log.rpartition("(most recent call first):")[2])
    if match is None:
        return None
    file, line, function = match[1], int(match[2]), match[3]
    code = linecache.getline(file, line).strip()
    return {"file": file, "line": line, "function": function, "code": code}
