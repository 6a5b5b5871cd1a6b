"""Say what `check` found: its verdict, where it failed, and what the model needs."""

import functools
import linecache
import os
import re
import signal
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from typing import Any

from gpupickle.checking.known import Known
from gpupickle.checking.requirements import requirement, upper_bounds
from gpupickle.format.compare import ALL_NAN
from gpupickle.imports import file_of, is_third_party
from gpupickle.registry import has_backend
from gpupickle.versions import Distribution, distribution_of, installed_by, unlabelled

Facts = dict[str, Any]  # what `child.main` tells, and "seconds", "status" and "log"

TIMEOUT_VARIABLE = "GPUPICKLE_CHECK_TIMEOUT"

_GPU = re.compile(r"cuda|cupy|nvidia|cudnn|cublas|nccl|(?<![a-z])gpu(?!pickle)", re.IGNORECASE)
_FAULT_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)  # faulthandler's


def verdict_of(report: dict[str, Any]) -> str:
    """Say in a sentence how the check ended."""
    if failure := report["failure"]:
        return {
            "start": "the interpreter could not run the check",
            "load": "it does not load",
            "arguments": "it loads, but its example's arguments do not",
            "call": f"it loads, but the call of {report['method']} fails",
        }[failure["stage"]]
    if any(mismatch.endswith(ALL_NAN) for mismatch in report["mismatches"]):
        return "it loads, but its answers are NaN"
    if report["compared"]:
        return f"it loads, and gives {'the recorded' if report['ok'] else 'other'} answers"
    if report["predicted"]:
        return "it loads and predicts; no answers were recorded to compare with"
    return "it loads; it has no example, so it predicted nothing"


def failure_of(facts: Facts, timeout: float, is_users: Callable[[str], bool]) -> Any:
    """Describe what went wrong, or return None."""
    stage = "call" if "method" in facts else "arguments" if facts.get("loaded") else "load"
    if errors := facts.get("errors"):
        stage = "load" if errors is facts.get("refusal") else stage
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
    log = log.partition("Current thread's C stack trace")[0]  # which follows, from Python 3.14 on
    match = _FAULT_FRAME.search(log.rpartition("(most recent call first):")[2])
    if match is None:
        return None
    file, line, function = match[1], int(match[2]), match[3]
    code = linecache.getline(file, line).strip()
    return {"file": file, "line": line, "function": function, "code": code}


class Needs:
    """The packages that a file names, and those that the user's code imports."""

    def __init__(self, facts: Facts, known: Known) -> None:
        self._facts, self._named, self._recorded = facts, known.packages, known.versions
        self._frames, self._held = known.frames, known.held
        # Only a header that `dump` wrote lists every distribution that the file names.
        is_dumped = "gpupickle" in known.containers and "python" in known.versions.writer
        self._lists_all = is_dumped and bool(known.versions.distributions)
        self._files: dict[str, str | None] = {**facts.get("places", {}), **facts.get("files", {})}
        for error in facts.get("errors", ()):  # a module that failed is no longer among the files
            for frame in error["frames"]:
                if frame["function"] == "<module>":
                    self._files.setdefault(frame["module"], frame["file"])
        self.is_users = functools.cache(self._is_users)

    def _is_users(self, package: str) -> bool:
        """Whether a package is the user's own: no installer has copied it there."""
        if not is_third_party(package):
            return package == "__main__"
        files = {m: f for m, f in self._files.items() if f and m.partition(".")[0] == package}
        return not any(installed_by(*item) for item in files.items())

    def _modules(self) -> list[str]:
        errors = self._facts.get("errors", ())
        named = {*self._named, *(e["lacks"].partition(".")[0] for e in errors if e["lacks"])}
        imported = self._facts.get("files", {})
        found = {module for module in imported if module in named} | {*self._frames}
        if errors or "finished" not in self._facts:  # the load may never have come to the others
            found |= {package for package in named if self._files.get(package) != ""}
        imports = self._facts.get("imports", ())
        found |= {m for _, m, _ in imports if "." in m and m.partition(".")[0] in named}
        for package in (
            pending := [*{m.partition(".")[0] for m in found}, "__main__", *self._held]
        ):  # it grows
            # A library declares what it needs, and only tries the rest; but a call may need more.
            stages = ["call"] if not has_backend(package) else []
            stages += ["load", "call"] if self.is_users(package) else []
            new = {m for by, m, stage in imports if by == package and stage in stages} - found
            found |= new
            pending += {module.partition(".")[0] for module in new}
        return sorted(filter(is_third_party, found))

    def report(self) -> dict[str, Any]:
        rows, local = {}, []
        if "places" not in self._facts:  # the interpreter never got to look
            return {"distributions": [], "requirements": [], "local_modules": []}
        for module in self._modules():
            file = self._files.get(module)
            here = distribution_of(module, file, self._facts.get("search_path"))
            if module.partition(".")[0] in self._held - self._named:
                continue
            if not here and (file or self._was_local(module)):
                local.append({"module": module, "file": file})
            elif (row := self._row(module, here))["name"] not in rows:
                rows[row["name"] or module] = row
        if ours := self._gpupickle():
            rows["gpupickle"] = ours
        ordered = [rows[name] for name in sorted(rows, key=str.lower)]
        return {
            "distributions": ordered,
            "requirements": list(_requirements(ordered)),
            "local_modules": local,
        }

    def _written_with(self, module: str, name: str | None = None) -> Distribution | None:
        """The writer's distribution. A namespace has several, so the one called `name` is best."""
        package = module.partition(".")[0]
        recorded = *self._recorded.distributions, *self._recorded.companions
        candidates = [each for each in recorded if each.package == package]
        return min(candidates, key=lambda each: each.name != name, default=None)

    def _was_local(self, module: str) -> bool:
        """Whether an absent module is one that nothing had installed, for the writer or for us."""
        if self._written_with(module) or distribution_of(module, file_of(module)):
            return False
        is_beside_us = file_of(module) or PathFinder.find_spec(module, [os.getcwd()])
        return bool(is_beside_us or (self._lists_all and module in self._named))

    def _row(self, module: str, here: Distribution | None) -> dict[str, Any]:
        written = self._written_with(module, here and here.name)
        known = written or here or distribution_of(module, file_of(module))
        version = written.version if written else self._recorded.writer.get(module)
        return _row(module, known and known.name, version, here and here.version)

    def _gpupickle(self) -> dict[str, Any] | None:
        """A file that plain pickle has opened does not need us."""
        here = self._facts.get("gpupickle") or None
        if not here and self._facts.get("loaded"):
            return None
        return _row("gpupickle", "gpupickle", self._recorded.writer.get("gpupickle"), here)


def _row(module: str, name: str | None, written: str | None, here: str | None) -> dict[str, Any]:
    if here is None:
        status = "absent"
    else:
        status = "differs" if written and unlabelled(written) != unlabelled(here) else "present"
    return {"module": module, "name": name, "writer": written, "here": here, "status": status}


def _requirements(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Lines for pip. A name is never guessed, since anyone may own the one that is likeliest.

    A version that the file does not record is the one here, unless this is plainly not the
    writer's environment: today's NumPy does not go with an old scikit-learn.
    """
    is_like_writers = not any(row["writer"] and row["status"] != "present" for row in rows)
    bounds = upper_bounds({row["name"]: row["writer"] for row in rows})
    for row in rows:
        name, version = row["name"], row["writer"] or (row["here"] if is_like_writers else None)
        if name is None:
            yield f"# whichever distribution has the module {row['module']!a}"
        else:
            yield requirement(name, version, bounds.get(name)) or f"# {name!a} {version!a}"
