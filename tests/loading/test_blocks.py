import numpy as np
import pytest
import torch

import gpupickle
from tests.support.workers import fresh


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_small_arrays_go_to_a_gpu_in_a_few_copies_and_stay_apart(library):
    def load():
        import counters
        import cupy

        hosts = [np.full(number % 70, number, "f4") for number in range(10_000)]
        to_gpu = cupy.asarray if library == "cupy" else lambda host: torch.tensor(host).cuda()
        data = gpupickle.dumps(list(map(to_gpu, hosts)))
        counters.reset()
        loaded = gpupickle.loads(data)
        uploads = counters.read().uploads
        assert [array.tolist() for array in loaded] == [host.tolist() for host in hosts]
        if library == "torch":
            assert loaded[1].untyped_storage().nbytes() == 4
            assert loaded[1].untyped_storage().resizable()
        return uploads

    assert fresh(load, gpus=1, simulated=True) == 1
