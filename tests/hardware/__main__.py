"""Run the tests and the benchmarks on a physical GPU, in steps of under five minutes each.

Every result goes to a file as it comes. A step of tests that runs out of time exits with 3, and
the same command then goes on where it stopped. With no step named, all are run to their end.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.support.results import outcomes
from tests.support.workers import ROOT, real_gpus

STEP_SECONDS = 290
TEST_SECONDS = 100
LAST_START = STEP_SECONDS - TEST_SECONDS - 10  # after this, no further test begins
PASSED, FAILED, MORE_TO_DO = 0, 1, 3

TESTS = {"kernels": ["tests/hardware"], "suite": ["--all", "--ignore=tests/hardware"]}
_ON_GPU = "--devices", "cuda", "--rounds", "3"
BENCHMARKS = {
    "gpt2": ["benchmarks", *_ON_GPU, "--only", "GPT-2"],
    "small-tensors": ["benchmarks", *_ON_GPU, "--only", "small tensors"],
    "one-tensor": ["benchmarks", *_ON_GPU, "--only", "one tensor"],
    "pause": ["benchmarks.pause", *_ON_GPU],
}


def run(arguments, log):
    """Run a module, with its output in `log`. Returns its status, or None if time ran out."""
    command = [sys.executable, "-u", "-m", *map(str, arguments)]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}  # a download would spend the step's time
    with log.open("a") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return process.wait(STEP_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):  # its workers would keep hold of the GPU
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_tests(step, folder):
    results = folder / f"{step}.jsonl"
    options = [f"--results={results}", "--continue-on-collection-errors", "-q"]
    options += [f"--timeout={TEST_SECONDS}", f"--session-timeout={LAST_START}"]
    before = outcomes(results)
    run(["pytest", *TESTS[step], *options], folder / f"{step}.log")
    found = outcomes(results)
    for test, outcome in found.items():
        if outcome in ("failed", "unfinished"):
            print(f"{outcome}: {test}")
    counts = Counter(found.values())
    print(f"{step}: {dict(counts)}; the details are in {folder}")
    if counts["waiting"] and found != before:
        return MORE_TO_DO
    return PASSED if counts["passed"] and counts.keys() <= {"passed", "skipped"} else FAILED


def run_benchmark(step, folder):
    (log := folder / f"{step}.log").unlink(missing_ok=True)
    status = run(BENCHMARKS[step], log)
    print(log.read_text() + ("It ran out of time." if status is None else ""))
    return PASSED if status == 0 else FAILED


def run_step(step, folder):
    return (run_tests if step in TESTS else run_benchmark)(step, folder)


def main():
    parser = argparse.ArgumentParser("python -m tests.hardware", description=__doc__)
    parser.add_argument("step", nargs="?", choices=[*TESTS, *BENCHMARKS])
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "hardware")
    options = parser.parse_args()
    if not real_gpus():
        parser.error("nvidia-smi lists no GPU")
    (folder := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    if options.step:
        return run_step(options.step, folder)
    statuses = []
    for step in *TESTS, *BENCHMARKS:
        while (status := run_step(step, folder)) == MORE_TO_DO:
            pass
        statuses.append(status)
    return max(statuses)


if __name__ == "__main__":
    sys.exit(main())
