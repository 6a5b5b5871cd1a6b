"""A pytest plugin that writes each result to a file as it comes, and goes on from that file.

A test gets a line of JSON when it is found ("waiting"), when it starts ("unfinished") and when it
ends. So a run that is killed still names every failure, and the test that it was in.
"""

import json
from pathlib import Path

import pytest


def outcomes(path):
    """The latest outcome of each test in a file of results."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["test"]: entry["outcome"] for entry in map(json.loads, lines)}


class Results:
    def __init__(self, path):
        self._path = Path(path)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        known = outcomes(self._path)
        items[:] = [item for item in items if known.get(item.nodeid, "waiting") == "waiting"]
        for item in items:
            self._write(item.nodeid, "waiting")

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report.nodeid, "failed", details=report.longreprtext)

    def pytest_runtest_logstart(self, nodeid):
        self._write(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            seconds = round(report.duration, 2)
            self._write(report.nodeid, report.outcome, seconds=seconds, details=report.longreprtext)

    def _write(self, test, outcome, **more):
        with self._path.open("a") as file:
            print(json.dumps({"test": test, "outcome": outcome, **more}), file=file)
