import os

import pytest

from tests.support import systems
from tests.support.results import Results
from tests.support.workers import Worker

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"  # so that every process rounds alike
os.environ.pop("GPUPICKLE_DEVICE", None)


def pytest_addoption(parser):
    parser.addoption("--like", choices=systems.LACKING, help="run without the calls that it lacks")
    parser.addoption("--results", help="a file to which results are added; its tests are not rerun")


def pytest_configure(config):
    if config.option.like:
        systems.imitate(config.option.like)
    if config.option.results:
        config.pluginmanager.register(Results(config.option.results))


def _worker(name, doc, gpus=0, **options):
    def fixture():
        with Worker(gpus, **options) as worker:
            yield worker

    fixture.__doc__ = doc
    return pytest.fixture(fixture, scope="session", name=name)


_two = _worker("two_gpus", "A process with cuda:0 and cuda:1.", 2)
_one = _worker("one_gpu", "A process with cuda:0.", 1)
_none = _worker("no_gpu", "A process that has no GPU, and no CuPy.", without=["cupy", "cupyx"])
_bare = _worker(
    "no_frameworks",
    "A process with gpupickle, but no GPU and no framework.",
    without=["torch", "cupy", "cupyx", "jax", "jaxlib", "skorch", "sklearn", "joblib", "dill"],
)
_plain = _worker(
    "no_gpupickle",
    "A process with no GPU, in which gpupickle cannot be imported.",
    without=["gpupickle", "cupy", "cupyx"],
)
