"""Run the process of `check`, and hear what it found."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from gpupickle.format.example import StoredExample

Facts = dict[str, Any]  # what `child.main` tells, and "seconds", "status" and "log"

_WITHOUT_GPUS = {
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "-1"),
    "JAX_PLATFORMS": "cpu",
    "GPUPICKLE_DEVICE": "cpu",  # for MPS, which nothing hides
}
_GRACE = 5  # seconds, in which the child is to say where it hung and stop by itself
_LOG_TAIL = 8000


class Job(NamedTuple):
    file: str
    example: StoredExample | None
    packages: list[str]  # to be looked for, even if the load never gets to them
    python: str | None
    redirect: bool
    timeout: float


def run(job: Job) -> Facts:
    with tempfile.TemporaryDirectory(prefix="gpupickle-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        orders = {key: getattr(job, key) for key in ("file", "packages", "redirect", "timeout")}
        orders |= {"method": job.example and job.example.method}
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


def _wait_for(job: Job, folder: Path) -> int:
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
