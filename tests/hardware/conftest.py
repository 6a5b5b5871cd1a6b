"""These tests run kernels, which the simulator cannot. They alone may be skipped in CI."""

import pytest

from tests.support.workers import Worker, real_gpus

# JAX would take most of the GPU, and NCCL listen on every interface.
ENV = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="session", autouse=True)
def needs_hardware():
    if not real_gpus():
        pytest.skip("needs a physical GPU")


@pytest.fixture(scope="module")
def gpu():
    with Worker(1, env=ENV) as machine:
        yield machine
