"""Code that cloudpickle stored runs on the Python that stored it, and on no other."""

import sys

import cloudpickle
import pytest

import gpupickle
from tests.support.workers import ROOT

HERE = "{}.{}".format(*sys.version_info)
STORED = sorted((ROOT / "tests" / "data" / "bytecode").glob("cloudpickle-*.pkl"))


def test_code_of_this_python_runs():
    def running_sums(values, start=0):
        def add(value):
            nonlocal start
            return (start := start + value)

        try:
            yield from (add(value) for value in values)
        finally:
            del values

    data = cloudpickle.dumps(running_sums)
    assert list(gpupickle.loads(data)([1, 2, 3], *[10])) == [11, 13, 16]


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_code_of_another_python_is_refused_by_its_version(path):
    version = path.stem.partition("-")[2]
    if version == HERE:
        assert gpupickle.load(path)["function"](2) == [4, "2"]
        return
    with pytest.raises(gpupickle.MissingCodeError, match=rf"{version}.*Python {HERE} cannot run"):
        gpupickle.load(path)
