"""Which devices the backends find, and which they touch."""

import ctypes

import numpy as np
import pytest
import torch

import gpupickle
from gpupickle.backends.torch.storage import TORCH
from tests.support.workers import fresh


def test_a_mac_gpu_is_found_by_the_call_that_every_torch_has(monkeypatch):
    monkeypatch.delattr(torch.mps, "is_available", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert TORCH.devices() == ["mps:0"]


def gpus_with_a_context():
    def has_one(gpu):
        flags, active = ctypes.c_uint(), ctypes.c_int()
        ctypes.CDLL(None).cuDevicePrimaryCtxGetState(gpu, ctypes.byref(flags), ctypes.byref(active))
        return active.value

    return list(filter(has_one, range(4)))


def test_cupy_starts_no_context_on_the_gpus_of_other_jobs(tmp_path):
    def run():
        import cupy

        gpupickle.format.workers._most_threads = lambda: 4
        cupy.cuda.Device(2).use()
        array = cupy.asarray(np.ones(8 << 20))
        gpupickle.dump(array, path := tmp_path / "array")
        assert gpus_with_a_context() == [2]
        gpupickle.dump_async(array, path).result()
        assert gpus_with_a_context() == [2]
        assert gpupickle.load(path).get().all()
        assert gpus_with_a_context() == [2]
        (pool := cupy.get_default_memory_pool()).free_all_blocks()
        pool.set_limit(80 << 20)
        with pytest.raises(gpupickle.DeviceError, match="out of memory"):
            gpupickle.load(path)
        assert gpus_with_a_context() == [2]

    fresh(run, gpus=4, simulated=True)
