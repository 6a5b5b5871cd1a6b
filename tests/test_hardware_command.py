"""The command for a physical GPU, tried on tests that fail in each way that one can."""

import json
import os

import pytest

from tests.hardware import __main__ as command
from tests.support.results import outcomes

TESTS = """
import os, time

def test_fails():
    assert "up" == "down"

def test_hangs(no_frameworks):
    no_frameworks(time.sleep, 1000)

def test_has_the_same_worker(no_frameworks):
    assert no_frameworks(abs, -1) == 1

def test_crashes():
    os._exit(1)

def test_comes_last():
    pass
"""


@pytest.fixture
def step(tmp_path, monkeypatch):
    (tmp_path / "test_all.py").write_text(TESTS)
    monkeypatch.setitem(command.TESTS, "step", [tmp_path, "-p", "tests.conftest"])
    monkeypatch.setattr(command, "TEST_SECONDS", 4)
    return lambda: command.run_step("step", tmp_path)


def test_every_failure_is_named_and_the_next_run_goes_on(step, tmp_path, capsys):
    assert step() == command.MORE_TO_DO
    assert step() == command.FAILED
    results = tmp_path / "step.jsonl"
    assert {test.split("::")[1]: outcome for test, outcome in outcomes(results).items()} == {
        "test_fails": "failed",
        "test_hangs": "failed",
        "test_has_the_same_worker": "passed",
        "test_crashes": "unfinished",
        "test_comes_last": "passed",
    }
    details = [json.loads(line).get("details", "") for line in results.read_text().splitlines()]
    assert any("'up' == 'down'" in text for text in details)
    assert "::test_crashes" in capsys.readouterr().out


def test_a_step_is_ended_at_its_limit(tmp_path, monkeypatch, capsys):
    endless = "import os, time; print(os.getpid()); time.sleep(1000)"
    monkeypatch.setitem(command.BENCHMARKS, "step", ["timeit", endless])
    monkeypatch.setattr(command, "STEP_SECONDS", 2)
    assert command.run_step("step", tmp_path) == command.FAILED
    assert "ran out of time" in capsys.readouterr().out
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "step.log").read_text()), 0)
