"""Streams, allocators and generators as a real driver has them."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpupickle
from tests.backends.test_torch import TENSORS, describe
from tests.support.workers import fresh

MIB = 1 << 20
CYCLES = 500_000_000  # about a quarter of a second


def array_of(library, tensor):
    import cupy

    return tensor if library == "torch" else cupy.from_dlpack(tensor)


LIBRARIES = pytest.mark.parametrize("library", ["torch", "cupy"])


@LIBRARIES
@pytest.mark.parametrize("dumps", [gpupickle.dumps, lambda a: pickle.dumps(gpupickle.weights(a))])
def test_a_kernel_that_is_pending_on_another_stream_is_waited_for(gpu, library, dumps):
    def save():
        tensor = torch.zeros(4 * MIB, device="cuda").add_(1)  # loading a kernel would wait too
        array = array_of(library, tensor)
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(CYCLES)
            tensor.add_(1)
        assert not stream.query()
        return dumps({"array": array})

    assert (pickle.loads(gpu(save))["array"] == 2).all()


def test_a_load_is_not_overwritten_by_the_last_user_of_its_memory(gpu, tmp_path):
    def run():
        gpupickle.dump(torch.ones(16 * MIB, device="cuda"), tmp_path / "file")
        with torch.cuda.stream(torch.cuda.Stream()):
            freed = torch.empty(16 * MIB, device="cuda").fill_(5)
            torch.cuda._sleep(CYCLES)
            address = freed.fill_(7).data_ptr()
            del freed
            loaded = gpupickle.load(tmp_path / "file")
            return loaded.data_ptr() == address, loaded.unique().tolist()

    assert gpu(run) == (True, [1])


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_torchs_other_allocators(tmp_path, allocator):
    def run():
        tensors = [torch.rand(size, device="cuda") for size in (3, 5 * MIB, 1000, 20 * MIB)]
        gpupickle.dump(tensors, tmp_path / "file")
        return list(map(torch.equal, gpupickle.load(tmp_path / "file"), tensors))

    assert fresh(run, gpus=1, env={"PYTORCH_CUDA_ALLOC_CONF": allocator}) == [True] * 4


@pytest.mark.parametrize("allocator", ["malloc_managed", "malloc_async"])
def test_cupys_other_allocators(gpu, allocator):
    def run():
        import cupy

        with cupy.cuda.using_allocator(getattr(cupy.cuda, allocator)):
            array = cupy.arange(MIB)
            return (gpupickle.loads(gpupickle.dumps(array)) - array).any().item()

    assert not gpu(run)


@LIBRARIES
def test_an_array_over_4_gib_takes_no_more_of_the_gpu(gpu, tmp_path, library):
    def run():
        tensor = torch.arange((1 << 29) + 1000, device="cuda")
        array = array_of(library, tensor)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()  # not after: an earlier test's garbage may go
        gpupickle.dump(array, tmp_path / "file")
        extra = torch.cuda.max_memory_allocated() - before
        return extra, bool((gpupickle.load(tmp_path / "file") == array).all())

    try:
        assert gpu(run) == (0, True)
    finally:
        (tmp_path / "file").unlink(missing_ok=True)


@LIBRARIES
def test_running_out_of_memory(tmp_path, library):
    def run():
        import cupy

        arrays = [array_of(library, torch.ones(16 * MIB, device="cuda")) for _ in range(4)]
        gpupickle.dump(arrays, tmp_path / "file")
        del arrays
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(200 * MIB / torch.cuda.mem_get_info()[1])
        (pool := cupy.get_default_memory_pool()).set_limit(200 * MIB)
        with pytest.raises(gpupickle.DeviceError, match=r'out of memory.*device="cpu"') as kept:
            gpupickle.load(tmp_path / "file")
        return kept.value and torch.cuda.memory_reserved() + pool.total_bytes()

    assert fresh(run, gpus=1) == 0


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_a_generator_goes_on_where_it_was(gpu, dumps):
    def run():
        generator = torch.Generator("cuda").manual_seed(1)
        torch.rand(5, device="cuda", generator=generator)
        pair = gpupickle.loads(dumps(generator)), generator
        return [torch.rand(5, device="cuda", generator=each).tolist() for each in pair]

    loaded, live = gpu(run)
    assert loaded == live


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
@pytest.mark.parametrize("name", sorted(TENSORS.keys() - {"meta"}))
def test_each_kind_of_tensor(gpu, name, dumps):
    def save():
        with torch.device("cuda"):
            tensor = TENSORS[name]()
        loaded = gpupickle.loads(data := dumps(tensor))
        assert tensor.is_cuda and loaded.is_cuda and describe(loaded) == expected
        return data

    host = TENSORS[name]()
    # Plain pickle itself forgets the subclass of a parameter.
    expected = describe(pickle.loads(dumps(host)) if dumps is pickle.dumps else host)
    assert describe(gpupickle.loads(gpu(save))) == expected


def test_a_save_while_another_thread_trains_verifies(gpu, tmp_path):
    def run():
        weights = torch.zeros(32 * MIB, device="cuda")
        with ThreadPoolExecutor() as pool:
            saving = pool.submit(gpupickle.dump, weights, tmp_path / "file")
            while not saving.done():
                weights.add_(1)[0].item()
        saving.result()

    gpu(run)
    assert len(np.unique(gpupickle.load(tmp_path / "file"))) > 1


def test_loading_to_the_cpu_starts_no_context(gpu):
    def load(data):
        return gpupickle.loads(data, device="cpu").tolist(), torch.cuda.is_initialized()

    data = gpu(lambda: gpupickle.dumps(torch.ones(2, device="cuda")))
    assert fresh(load, data, gpus=1) == ([1, 1], False)
