"""`check`: load a file where there is no GPU, and see that it still gives its answers."""

import contextlib
import json
import math
import numbers
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from gpupickle.checking.known import Known, local_path, read_known
from gpupickle.checking.report import TIMEOUT_VARIABLE, Facts, Needs, failure_of, verdict_of
from gpupickle.errors import OptionError
from gpupickle.files.open import File
from gpupickle.format.compare import (
    Comparison,
    Tolerance,
    only_nan,
)
from gpupickle.format.example import StoredExample
from gpupickle.interop.run import RUN_VARIABLE
from gpupickle.saving.api import dumps
from gpupickle.saving.example import unrecorded

_SECONDS, _SECONDS_PER_GIB = 300, 120
_WITHOUT_GPUS = {
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "-1"),
    "JAX_PLATFORMS": "cpu",
    "GPUPICKLE_DEVICE": "cpu",  # for MPS, which nothing hides
    RUN_VARIABLE: "",  # or a redirect would hide what the model lacks
}
_GRACE = 5  # seconds, in which the child is to say where it hung and stop by itself
_LOG_TAIL = 8000


class _Job(NamedTuple):
    file: str
    example: StoredExample | None
    packages: list[str]  # to be looked for, even if the load never gets to them
    loader: str  # the module whose `load` opens it where there is no gpupickle
    python: str | None
    redirect: bool | None
    timeout: float


def check(
    file: File,
    *,
    example: Any = None,
    python: str | os.PathLike[str] | None = None,
    redirect: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> dict[str, Any]:
    """Load a file in a fresh process that sees no GPU, replay its example, and compare.

    Like `load`, this runs whatever code the file names. A file that cannot be read at all raises
    an error, as it does in `verify`.

    :param example: a call to make in place of the file's own, as for `dump`. It has no recorded
        outputs, so it passes if it returns anything but NaN.
    :param python: the interpreter to try the file with. It need not have gpupickle.
    :param redirect: as for `load`.
    :param rtol: with `atol`, as for `numpy.isclose`. By default both suit each output's dtype.
    :returns: what ``gpupickle check --json`` prints. Its "ok" says whether the file passed.
    """
    _check_tolerances(rtol=rtol, atol=atol)
    interpreter = None if python is None else _interpreter(python)
    with local_path(file) as (name, path):
        known = read_known(path, name, None if example is None else unrecorded(example, dumps))
        timeout = _timeout(known.nbytes)
        packages = sorted(known.packages)
        job = _Job(path, known.example, packages, known.loader, interpreter, redirect, timeout)
        report = _attempt(job, known, Tolerance(rtol, atol, known.precision))
    return {"file": name, **report, "verdict": verdict_of(report)}


def _attempt(job: _Job, known: Known, tolerance: Tolerance) -> dict[str, Any]:
    facts = _run(job)
    needs = Needs(facts, known)
    comparison = None
    if "outputs" in facts and job.example and job.example.outputs is not None:
        comparison = Comparison(job.example.outputs, facts["outputs"], tolerance)
    mismatches = only_nan(facts.get("outputs", {})) + (comparison.mismatches if comparison else [])
    if "refusal" in facts and not mismatches:  # it passes by the caller's terms, but not `load`'s
        facts = {"errors": facts["refusal"], **facts}
    failure = failure_of(facts, job.timeout, needs.is_users)
    mends = None
    if failure and failure["asks_for_gpu"] and facts.get("can_redirect") and not job.redirect:
        mends = _attempt(job._replace(redirect=True), known, tolerance)["ok"]
    return {
        "ok": not (failure or mismatches),
        "interpreter": job.python or sys.executable,
        "python": {"writer": known.versions.writer.get("python"), "here": facts.get("python")},
        "loader": "gpupickle" if facts.get("gpupickle", True) else job.loader,
        "redirect": job.redirect,
        "loaded": "loaded" in facts,
        "method": facts.get("method"),
        "predicted": "outputs" in facts,
        "compared": comparison is not None,
        "difference": comparison and comparison.largest,
        "mismatches": mismatches,
        "failure": failure,
        "redirect_mends": mends,
        **needs.report(),
        "bytecode": known.bytecode,
    }


def _interpreter(python: str | os.PathLike[str]) -> str:
    found = shutil.which(os.fsdecode(python))
    if found is None:
        raise OptionError(f"python must be an interpreter such as venv/bin/python, unlike {python}")
    return os.path.abspath(found)  # a link is not followed: a virtual environment's is one


def _check_tolerances(**tolerances: Any) -> None:
    for name, value in tolerances.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise OptionError(f"{name} must be a number that is not negative, unlike {value!r}")


def _timeout(nbytes: int) -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    if not text:
        return _SECONDS + round(_SECONDS_PER_GIB * nbytes / (1 << 30))
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise OptionError(f"{TIMEOUT_VARIABLE} must be a number of seconds, unlike {text!r}")


# The child's process


def _run(job: _Job) -> Facts:
    """Run the child, and hear what it found."""
    with tempfile.TemporaryDirectory(prefix="gpupickle-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        orders = {key: getattr(job, key) for key in ("file", "packages", "redirect", "timeout")}
        orders |= {"method": job.example and job.example.method, "loader": job.loader}
        orders |= {"is_our_interpreter": job.python is None}
        (folder / "job").write_text(json.dumps(orders))
        (folder / "arguments").write_bytes(job.example.arguments if job.example else b"")
        (folder / "facts").touch()
        (folder / "empty").mkdir()
        start = time.monotonic()
        status = _wait_for(job, folder)
        facts: Facts = {"seconds": time.monotonic() - start, "status": status}
        for line in (folder / "facts").read_text().split("\n")[:-1]:  # the last may be cut short
            facts |= json.loads(line)
        with (folder / "log").open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
            return facts | {"log": log.read().decode(errors="replace")}


def _wait_for(job: _Job, folder: Path) -> int:
    environment = {**os.environ, **_WITHOUT_GPUS}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    command = [job.python or sys.executable, str(Path(__file__).with_name("child.py")), str(folder)]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=folder / "empty",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(job.timeout + _GRACE)
    finally:
        process.kill()
        if hasattr(os, "killpg"):  # and whatever the model has started
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.wait()
