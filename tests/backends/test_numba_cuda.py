"""Numba's kernels run without a GPU, in its simulator. That starts a thread for each of theirs."""

import importlib
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gpupickle
from gpupickle import DeviceError, GPUPickleWarning, redirect
from gpupickle.redirecting.kernels import note_slowness
from tests.support.workers import ROOT, script

numba = pytest.importorskip("numba")
cuda = importlib.import_module("numba.cuda")
to_device, thread, shared = cuda.to_device, cuda.threadIdx, cuda.shared  # as if imported by name

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Numba kernels are running", "ignore:.*Grid size"),
]


@cuda.jit
def double(x):
    x[cuda.grid(1)] *= 2


@numba.njit
def square(x):
    return x * x


@cuda.jit(device=True)
def mirrored():
    return numba.cuda.blockDim.x - 1 - thread.x


@cuda.jit
def reverse_and_add(x, total):
    first, second = shared.array(4, numba.float32), cuda.shared.array(4, np.float32)
    first[thread.x], second[thread.x] = x[cuda.grid(1)], 100
    cuda.syncthreads()
    x[cuda.grid(1)] = first[mirrored()]
    cuda.atomic.add(total, 0, square(first[thread.x]))


def test_a_kernel_runs_on_device_arrays_with_one_notice():
    note_slowness.cache_clear()
    host = np.arange(8.0)
    with pytest.warns(GPUPickleWarning, match="Numba.*slow") as notices, redirect():
        stream = cuda.stream()
        with cuda.gpus[0], cuda.pinned(host), stream.auto_synchronize():
            x = to_device(host, stream)
            double[2, 4, stream](x)
            double.forall(8)(x)
            copy = cuda.device_array_like(x)
            copy.copy_to_device(x)
        cuda.synchronize()
    assert len([each for each in notices if each.category is GPUPickleWarning]) == 1
    assert type(copy.copy_to_host()) is np.ndarray
    assert copy.copy_to_host().tolist() == (4 * host).tolist() == list(range(0, 32, 4))


def test_threads_share_memory_and_call_functions():
    x, total = np.arange(8, dtype="f"), np.zeros(1)
    with redirect():
        reverse_and_add[2, 4](x, total)
        assert cuda.reduce(lambda a, b: max(a, b))(to_device(x), init=1) == 7
    assert (x.tolist(), total[0]) == ([3, 2, 1, 0, 7, 6, 5, 4], 140)


def test_arithmetic_is_a_gpus():
    @cuda.jit
    def kernel(pixel, out):
        out[0] = (pixel[0] + pixel[1]) / 2
        out[1], out[2], out[3] = math.log(0.0), math.sqrt(-1.0), math.floor(math.inf)
        pixel[0] += pixel[1]

    pixel, out = np.array([200, 100], "u1"), np.zeros(4)
    with redirect():
        kernel[1, 1](pixel, out)
    np.testing.assert_array_equal(out, [150, -np.inf, np.nan, np.inf])
    assert pixel[0] == 44


def test_tensors_and_cupys_arrays_share_their_memory_with_a_kernel():
    with redirect():
        cupy = importlib.import_module("cupy")
        tensor, array, own = torch.ones(2, device="cuda"), cupy.ones(2), to_device(np.ones(2))
        views = torch.as_tensor(own, device="cuda"), cupy.asarray(own)
        for each in tensor, cuda.as_cuda_array(tensor), array, own:
            double[1, 2](each)
        assert [each.tolist() for each in (tensor, array, *views)] == [[4, 4], *[[2, 2]] * 3]


def test_random_numbers_are_those_of_numbas_generator():
    random = importlib.import_module("numba.cuda.random")

    @cuda.jit
    def draw(states, out):
        out[thread.x] = random.xoroshiro128p_uniform_float64(states, thread.x)

    out = np.zeros(2)
    with redirect():
        states = random.create_xoroshiro128p_states(2, seed=1)
        on_host = states.copy_to_host()
        draw[1, 2](states, out)
    assert out.tolist() == [random.xoroshiro128p_uniform_float64(on_host, n) for n in range(2)]


def test_what_the_simulator_lacks_is_named():
    @cuda.jit
    def shuffle(x):
        x[0] = cuda.shfl_down_sync(0xFFFFFFFF, x[0], 1)

    @cuda.jit
    def wait_for_all(x):
        cuda.cg.this_grid().sync()

    with redirect():
        with pytest.raises(DeviceError, match="shfl_down_sync"):
            shuffle[1, 2](np.ones(1))
        with pytest.raises(DeviceError, match="several blocks"):
            wait_for_all[2, 1](np.ones(1))
        with pytest.raises(gpupickle.SaveError, match="copy_to_host"):
            gpupickle.dumps(to_device(np.ones(1)))


def test_a_probe_finds_a_gpu_only_if_it_is_pretended_and_a_scope_leaves_none():
    with redirect():
        assert not cuda.is_available()
        assert numba.vectorize(["int64(int64)"])(lambda x: x + 1)(1) == 2
    with redirect(pretend_gpu=True):
        assert cuda.is_available()
        assert [gpu.id for gpu in cuda.gpus] == [cuda.select_device(0).id] == [0]
    assert not cuda.is_available()
    with pytest.raises(cuda.CudaSupportError):
        to_device(np.ones(1))


def test_a_model_takes_its_kernels_and_ufuncs_along(tmp_path, monkeypatch):
    file = Path(shutil.copy(Path(__file__).with_name("numba_kernels.py"), tmp_path / "authors.py"))
    monkeypatch.syspath_prepend(tmp_path)
    with redirect():
        data = gpupickle.dumps(importlib.import_module("authors").Model())
    x, expected = np.arange(6.0).reshape(3, 2), [5, 11, 17]
    del sys.modules["authors"]  # which the load must then import, without a GPU to compile for
    assert gpupickle.loads(data).predict(x).tolist() == expected
    del sys.modules["authors"]
    file.unlink()
    importlib.invalidate_caches()
    loaded = gpupickle.loads(data)
    assert loaded.predict(x + 0.25).tolist() == [5, 11, 17]
    assert gpupickle.loads(gpupickle.dumps(loaded)).predict(x).tolist() == expected


def test_the_kernels_that_a_release_stored():
    model = gpupickle.load(ROOT / "tests/data/golden/0.3.0/numba.pkl")
    assert model.predict(np.arange(6.0).reshape(3, 2)).tolist() == [5, 11, 17]


PROGRAM = """
import torch, triton, triton.language as tl
from numba import cuda

@triton.jit
def double(x, SIZE: tl.constexpr):
    at = x + tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(at, 2 * tl.load(at))

@cuda.jit("void(float32[:])")
def increase(x):
    x[cuda.grid(1)] += 1

x = torch.arange(4.0, device="cuda")
for _ in range(2):
    double[(2,)](x, SIZE=2)
    increase[2, 2](x)
print(x.tolist())
"""


def test_a_program_that_imports_triton_and_numba_itself_is_run(tmp_path):
    pytest.importorskip("triton", minversion="3.5")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    done = script(
        "import runpy; runpy.run_module('gpupickle', run_name='__main__')", "run", program
    )
    assert done.stdout == "[3.0, 7.0, 11.0, 15.0]\n"
    assert done.stderr.count("very slow") == 2
