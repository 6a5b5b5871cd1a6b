"""Round trips of what is very large or very deep."""

import pickle

import numpy as np
import pytest

import gpupickle
from tests.support.workers import fresh


def test_a_chain_100_000_deep(no_frameworks):
    def run():
        chain = np.ones(2)
        for _ in range(100_000):
            chain = [chain]
        data = gpupickle.dumps(chain)
        depths = []
        for chain in gpupickle.loads(data), gpupickle.loads(data, safe=True):
            depths.append(0)
            while isinstance(chain, list):
                chain, depths[-1] = chain[0], depths[-1] + 1
        return depths, chain.tolist()

    assert no_frameworks(run) == ([100_000, 100_000], [1, 1])


def test_an_array_over_4_gib(tmp_path):
    def run():
        array = np.zeros((4 << 30) + 4096, np.uint8)  # untouched pages take no memory
        array[[0, 1 << 31, 1 << 32, -1]] = 1, 2, 3, 4
        gpupickle.dump([array, array[-2:]], tmp_path / "file")
        gpupickle.verify(tmp_path / "file")
        whole, tail = gpupickle.load(tmp_path / "file", mmap=True)
        return whole[[0, 1 << 31, 1 << 32]].tolist(), tail.tolist()

    try:
        assert fresh(run) == ([1, 2, 3], [0, 4])
    finally:
        (tmp_path / "file").unlink(missing_ok=True)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_running_out_of_device_memory_suggests_the_cpu_and_frees_it(one_gpu, tmp_path, library):
    import torch

    def save():
        import cupy

        hosts = [np.ones(24 << 20, np.uint8) for _ in range(4)]
        placed = [torch.tensor(h).cuda() if library == "torch" else cupy.asarray(h) for h in hosts]
        gpupickle.dump(placed, tmp_path / "ours")
        (tmp_path / "plain").write_bytes(pickle.dumps(placed))

    def load():
        import counters

        for name in "ours", "plain":
            with pytest.raises(gpupickle.DeviceError, match=r'out of memory.*device="cpu"') as kept:
                gpupickle.load(tmp_path / name)
            assert counters.read().total_now == 0 and kept.value
            assert len(gpupickle.load(tmp_path / name, device="cpu")) == 4

    one_gpu(save)
    fresh(load, gpus=1, memory=64 << 20)


@pytest.mark.parametrize("short", range(0, 192, 64))
def test_payloads_that_end_near_a_piece_boundary(tmp_path, short):
    def arrays_from(size):
        return [np.full(n, 7, np.uint8) for n in (size, 0, 1, 3 << 20, 100)]

    start = gpupickle.dumps(arrays_from(2_000_000)).index(bytes([7]) * 64)
    for size in range((2 << 20) - start - short - 1, (2 << 20) - start - short + 2):
        gpupickle.dump(saved := arrays_from(size), tmp_path / "file", fsync=False)
        for loaded in (
            gpupickle.load(tmp_path / "file"),
            pickle.loads((tmp_path / "file").read_bytes()),
        ):
            assert all(map(np.array_equal, loaded, saved))
