"""Which devices the backends find, and which they touch."""

import ctypes
import os
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import gpupickle
from gpupickle.backends.torch.storage import TORCH
from tests import models
from tests.configs import Model
from tests.support.savers import torch_saved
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


def test_a_load_to_the_cpu_leaves_cuda_to_a_forked_child(one_gpu):
    def save():
        import cupy

        arrays = {"net": models.MLP().cuda(), "table": cupy.asarray(np.ones(2))}
        model = Model(config={"device": "cuda"}, where=torch.device("cuda"), **arrays)
        return [dumps(model) for dumps in (gpupickle.dumps, pickle.dumps, torch_saved)]

    def load(files):
        for data in files:
            with pytest.warns(gpupickle.GPUPickleWarning, match="not in use.*redirect=True"):
                gpupickle.loads(data, device="cpu", redirect=False)
            gpupickle.loads(data, device="cpu")
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        if not os.fork():
            os._exit(not torch.cuda.is_available())
        return os.wait()[1]

    assert fresh(load, one_gpu(save), gpus=1) == 0


def test_a_rank_waits_for_its_own_stream_and_not_for_a_receive(tmp_path):
    def run():
        import cupy

        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", None, 1, 0)
        ones = torch.ones(1000).pin_memory()
        weight, message = torch.zeros(1000).cuda(), torch.zeros(1000).cuda()
        array, own = cupy.asarray(np.zeros(1000, "f4")), cupy.cuda.Stream(non_blocking=True)
        gpupickle.loads(gpupickle.dumps([weight, array]))  # so that the pools have their memory
        with torch.cuda.stream(receive := torch.cuda.Stream()):
            message.copy_(ones, non_blocking=True)
        with torch.cuda.stream(torch.cuda.Stream()), own:
            weight.copy_(ones, non_blocking=True)
            array.data.copy_from_host_async(ones.data_ptr(), array.nbytes)
            data = gpupickle.dumps([weight, array])
        gpupickle.loads(data)
        return data, receive.query()

    data, has_waited = fresh(run, gpus=1, simulated=True, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [array.tolist() for array in gpupickle.loads(data)] == [[1] * 1000] * 2
    assert not has_waited


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("Allocation on device"),
        RuntimeError("MPS out of memory"),
    ],
)
def test_a_full_device_is_told_by_the_class_or_the_words_of_the_error(monkeypatch, error):
    monkeypatch.setattr(torch, "empty", mock.Mock(side_effect=error))
    with pytest.raises(gpupickle.DeviceError, match="cuda:0 is out of memory"):
        TORCH.empty(8, "cuda:0")
