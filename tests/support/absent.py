"""A pytest plugin that skips a test, or a file of tests, for want of an optional package."""

import importlib.util
import re

import pytest

OPTIONAL = (
    "accelerate cupy cupyx dask dill distributed fsspec h5py hypothesis jax joblib lightning lz4 "
    "moto pandas peft pyarrow pydantic ray s3fs safetensors scipy sklearn skorch torch "
    "transformers yaml zstandard"
)


def _skip_if_absent(report, path):
    """The report's text is searched, since the error may be that of another process."""
    names = re.findall(r"No module named '(\w+)", report.longreprtext) if report.failed else []
    for name in names:
        if name in OPTIONAL.split() and not importlib.util.find_spec(name):
            report.outcome, report.longrepr = "skipped", (str(path), 1, f"Skipped: needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_absent((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_absent((yield), item.path)
