import os

import pytest

from tests.machines import Machine

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"  # so that every process rounds alike
os.environ.pop("GPUPICKLE_DEVICE", None)


def _machine(name, doc, gpus=0, **options):
    def fixture():
        with Machine(gpus, **options) as machine:
            yield machine

    fixture.__doc__ = doc
    return pytest.fixture(fixture, scope="session", name=name)


_two = _machine("two_gpus", "A process with cuda:0 and cuda:1.", 2)
_one = _machine("one_gpu", "A process with cuda:0.", 1)
_none = _machine("no_gpu", "A process that has no GPU, and no CuPy.", without=["cupy", "cupyx"])
_bare = _machine(
    "no_frameworks",
    "A process with gpupickle, but no GPU and no framework.",
    without=["torch", "cupy", "cupyx", "jax", "jaxlib", "skorch", "sklearn", "joblib", "dill"],
)
_plain = _machine(
    "no_gpupickle",
    "A process with no GPU, in which gpupickle cannot be imported.",
    without=["gpupickle", "cupy", "cupyx"],
)
