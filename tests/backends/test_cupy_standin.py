"""Code for CuPy runs inside `redirect()`, whether CuPy is absent or has no device."""

import copy
import importlib
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import gpupickle
from gpupickle import DeviceError, redirect
from tests.support.workers import Worker

W = np.arange(6, dtype="float32").reshape(3, 2) / 10
X = np.eye(3, dtype="float32")

MODULE = """
import cupy as cp
import cupyx.scipy.sparse
from cupy import asnumpy
from cupyx.scipy.special import expit

KERNEL = cp.RawKernel("", "unused")

class Model:
    def __init__(self, weights, sparse):
        self.xp, self.device = cp, cp.cuda.Device(0)
        self.weights, self.sparse = cp.asarray(weights), cupyx.scipy.sparse.csr_matrix(sparse)

    def predict(self, x):
        assert cp.get_array_module(self.weights) is self.xp
        with self.device, cp.cuda.Stream():
            scores = expit(self.sparse @ self.xp.asarray(x) @ self.weights)
        cp.get_default_memory_pool().free_all_blocks()
        return asnumpy(scores), self.weights.get(), self.sparse.get()
"""


@pytest.fixture(scope="module")
def no_device():
    """A process that has CuPy, but no GPU."""
    with Worker() as worker:
        yield worker


@pytest.fixture(params=["no_gpu", "no_device"])
def server(request):
    return request.getfixturevalue(request.param)


def import_model(folder):
    sys.path.insert(0, str(folder))
    sys.modules.pop("cupy_model", None)
    return importlib.import_module("cupy_model")


@pytest.fixture(scope="module")
def folder(one_gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cupy")
    (folder / "cupy_model.py").write_text(MODULE)

    def save():
        model = import_model(folder).Model(W, scipy.sparse.csr_matrix(X))
        gpupickle.dump(model, folder / "model.pkl")

    one_gpu(save)
    return folder


def check(prediction):
    scores, weights, sparse = prediction
    assert type(scores) is type(weights) is np.ndarray
    assert type(sparse) is scipy.sparse.csr_matrix
    np.testing.assert_array_equal(scores, scipy.special.expit(W))
    np.testing.assert_array_equal(weights, W)


def test_a_model_whose_module_imports_cupy_predicts(server, folder):
    def run():
        sys.path.insert(0, str(folder))
        sys.modules.pop("cupy_model", None)
        model = gpupickle.load(folder / "model.pkl", redirect=True)
        check(model.predict(X))
        check(copy.deepcopy(model).predict(X))
        check(gpupickle.loads(gpupickle.dumps(model), redirect=True).predict(X))

    server(run)


def test_a_module_that_already_holds_the_real_cupy_is_redirected(no_device, folder):
    def run():
        module = import_model(folder)
        check(gpupickle.load(folder / "model.pkl", redirect=True).predict(X))
        assert module.cp is sys.modules["cupy"]

    no_device(run)


@pytest.mark.parametrize("save", [gpupickle.dumps, pickle.dumps])
def test_saved_functions_are_found_by_name_and_saved_kernels_are_refused(one_gpu, no_gpu, save):
    def functions():
        import cupy
        import cupyx.scipy.special

        kernels = cupy.ElementwiseKernel("T x", "T y", "y = x"), cupy.RawKernel("", "raw")
        return save([cupy.abs, cupyx.scipy.special.expit, *kernels])

    def run(data):
        absolute, expit, *kernels = gpupickle.loads(data, redirect=True)
        for kernel in kernels:
            with pytest.raises(DeviceError, match="no CPU form"):
                kernel(W)
        return expit(absolute(-W)).get()

    np.testing.assert_array_equal(no_gpu(run, one_gpu(functions)), scipy.special.expit(W))


def test_a_class_that_was_stored_by_value_predicts(one_gpu, server):
    def save():
        import cupy as cp

        class Model:
            def __init__(self):
                self.weights, self.activation = cp.asarray(W), cp.tanh

            def predict(self, x):
                return cp.linalg.norm(self.activation(cp.asarray(x) @ self.weights), axis=1).get()

        with pytest.warns(gpupickle.GPUPickleWarning, match="the code of"):
            return gpupickle.dumps(Model())

    data = one_gpu(save)
    found = server(lambda: gpupickle.loads(data, redirect=True).predict(X))
    np.testing.assert_array_equal(found, np.linalg.norm(np.tanh(W), axis=1))


def test_a_model_saved_on_the_cpu_goes_back_to_the_gpu(one_gpu, no_gpu, folder):
    def save_again():
        sys.path.insert(0, str(folder))
        return gpupickle.dumps(gpupickle.load(folder / "model.pkl", redirect=True))

    def kinds(data):
        model = gpupickle.loads(data)
        values = model.weights, model.sparse, model.device
        return [type(value).__module__.partition(".")[0] for value in values], model.xp.__name__

    assert one_gpu(kinds, no_gpu(save_again)) == (["cupy", "cupyx", "cupy"], "cupy")


SPELLINGS = {
    "w.sum()": "W.sum()",
    "w.argmax()": "W.argmax()",
    "w[1, 1]": "W[1, 1]",
    "w.mean(axis=0)": "W.mean(axis=0)",
    "w[0] @ w[1]": "W[0] @ W[1]",
    "cp.concatenate([w, w])": "np.concatenate([W, W])",
    "np.where(w > 0.2, w, 0)": "np.where(W > 0.2, W, 0)",
    "cp.zeros(2, dtype=cp.float32)": "np.zeros(2, 'float32')",
    "cp.linalg.svd(w)[1]": "np.linalg.svd(W)[1]",
    "cp.fft.rfft(w)": "np.fft.rfft(W)",
    "cp.add.reduce(W)": "W.sum(0)",
    "cp.fuse()(lambda x: x + 1)(w)": "W + 1",
    "cp.fromDlpack(w.toDlpack())": "W",
    "cp.random.RandomState(1).randn(2, dtype=cp.float32)": (
        "np.random.RandomState(1).randn(2).astype('float32')"
    ),
    "cp.random.RandomState(1).randint(9, size=3)": "np.random.RandomState(1).randint(9, size=3)",
    "cp.random.default_rng(1).random(2)": "np.random.default_rng(1).random(2)",
    "cupyx.scipy.special.logsumexp(w)": "scipy.special.logsumexp(W)",
    "cp.mgrid[0:2, 0:2]": "np.mgrid[0:2, 0:2]",
    "w[2, 1].round(1)": "W[2, 1].round(1)",
    "w.ptp()": "np.ptp(W)",
    "(x := cp.zeros(2)).scatter_add([0, 2], 1) or x": "[2.0, 0.0]",
    "cp.array(W.astype('>f4'), blocking=True)": "W",
    "cp.in1d(w, w[0])": "np.arange(6) < 2",
    "cp.product(cp.asfarray([2, 3])) * cp.NINF": "-np.inf",
    "cp.ndarray(2, 'f', w.data + 8)": "W[1]",
    "cp.random.Generator(cp.random.XORWOW(1)).random(2)": "np.random.default_rng(1).random(2)",
    "cp.random.set_random_state(cp.random.RandomState(1)) or cp.random.rand(2)": (
        "np.random.RandomState(1).rand(2)"
    ),
    "setattr(g := cp.random.default_rng(), 'bit_generator', cp.random.XORWOW(2)) or g.random(2)": (
        "np.random.default_rng(2).random(2)"
    ),
    "cupyx.rsqrt(w + 1)": "1 / np.sqrt(W + 1)",
    "cupyx.scipy.sparse.csr_matrix(w).T.tocsr().toarray()": "W.T",
}


def test_results_are_numpys_in_arrays_like_cupys(no_gpu):
    def run():
        with redirect():
            import cupy as cp
            import cupyx.scipy

            names = {"cp": cp, "cupyx": cupyx, "w": cp.asarray(W), "W": W, "np": np}
            return {spelling: eval(spelling, names).get() for spelling in SPELLINGS}

    for spelling, found in no_gpu(run).items():
        expected = np.asarray(eval(SPELLINGS[spelling]))
        np.testing.assert_array_equal(found, expected, spelling, strict=True)


def test_arrays_are_copied_to_and_from_the_stand_in_as_for_a_gpu(no_gpu):
    def run():
        with redirect():
            import cupy as cp

            host = np.zeros(1)
            array = cp.asarray(host)
            array += 1
            array.get()[0] = 5
            assert host[0] == 0
            assert array[0] == 1
            assert cp.asarray(array) is array
            assert cp.get_array_module(host) is np
            assert not isinstance(host, cp.ndarray)
            assert type(pickle.loads(pickle.dumps(array))) is np.ndarray

    no_gpu(run)


def test_pinned_memory_is_the_hosts(no_gpu):
    def run():
        with redirect():
            import cupy as cp
            import cupyx

            pool = cp.cuda.PinnedMemoryPool()
            cp.cuda.set_pinned_memory_allocator(pool.malloc)
            for memory in cp.cuda.alloc_pinned_memory(16), pool.malloc(16):
                host = np.frombuffer(memory, np.float32, 4)
                cp.arange(4, dtype="f").get(out=host)
                assert (host.tolist(), host.ctypes.data) == ([0, 1, 2, 3], memory.ptr)
            zeros = cupyx.zeros_like_pinned(cp.asarray(W))
            assert (type(zeros), zeros.shape, zeros.any()) == (np.ndarray, W.shape, False)

    no_gpu(run)


def test_an_array_may_be_made_over_a_tensors_pointer(no_gpu):
    def run():
        with redirect():
            import cupy as cp
            import torch

            tensor = torch.zeros(2, device="cuda")
            memory = cp.cuda.UnownedMemory(tensor.data_ptr(), 8, tensor)
            array = cp.ndarray(2, "f", cp.cuda.MemoryPointer(memory, 0))
            array += 1
            assert (tensor.tolist(), array.data.ptr) == ([1, 1], tensor.data_ptr())

    no_gpu(run)


def test_code_that_profiles_and_plans_runs(no_gpu):
    def run():
        with redirect():
            import cupy as cp
            from cupyx.profiler import benchmark, time_range

            calls = []
            with time_range("all"):
                timings = benchmark(time_range()(calls.append), (1,), n_repeat=3, n_warmup=2)
            cp.fft.config.get_plan_cache().clear()
            return len(calls), timings.cpu_times.shape, timings.gpu_times.shape

    assert no_gpu(run) == (5, (3,), (1, 3))


def test_a_name_that_is_merely_absent_is_not_said_to_need_a_gpu(server):
    def run():
        with redirect():
            import cupy

            with pytest.raises(AttributeError, match=r"cupy\.zerros is not in") as name:
                cupy.zerros(1)
            with pytest.raises(ModuleNotFoundError, match=r"cupyx\.signal is not in") as module:
                importlib.import_module("cupyx.signal")
            with pytest.raises(ValueError, match="dtype object"):
                cupy.asarray(object())
        return [isinstance(each.value, DeviceError) for each in (name, module)]

    assert server(run) == [False, False]


def test_availability_is_truthful_unless_pretended(server):
    def run(pretend_gpu):
        with redirect(pretend_gpu=pretend_gpu):
            import cupy

            return cupy.cuda.is_available(), cupy.cuda.runtime.getDeviceCount()

    assert server(run, False) == (False, 0)
    assert server(run, True) == (True, 1)


def test_what_has_no_cpu_form_says_so(server):
    def run():
        with redirect():
            import cupy

            kernel = cupy.ElementwiseKernel("T x", "T y", "y = x")
            with pytest.raises(DeviceError, match=r"ElementwiseKernel.*CUDA C.*no CPU form"):
                kernel(cupy.ones(1))
            with pytest.raises(DeviceError, match=r"cupy\.cuda\.cublas.*no CPU form"):
                cupy.cuda.cublas.create()
            with pytest.raises(ImportError, match="no CPU form"):
                import cupy.cuda.nccl

    server(run)


def test_the_stand_in_is_for_the_scope_and_its_thread_alone(no_gpu):
    def run():
        with ThreadPoolExecutor(1) as other, redirect():
            assert importlib.import_module("cupy").ones(1).get() == 1
            with pytest.raises(ImportError):
                other.submit(importlib.import_module, "cupy").result()
        with pytest.raises(ImportError):
            importlib.import_module("cupy")

    no_gpu(run)


def test_an_absent_gpu_leads_to_one_that_is_here(one_gpu):
    def run():
        with redirect():
            import cupy

            cupy.cuda.runtime.setDevice(3)
            with cupy.cuda.Device(3):
                array = cupy.asarray(W)
            assert isinstance(array.device, cupy.cuda.Device)
        return type(array) is sys.modules["cupy"].ndarray, array.device.id

    assert one_gpu(run) == (True, 0)


@pytest.mark.parametrize("name", ["dot", "matmul", "trace", "subtract", "greater", "polyval"])
def test_a_function_that_a_model_holds_is_that_of_its_name(one_gpu, no_gpu, name):
    data = one_gpu(lambda: pickle.dumps(getattr(importlib.import_module("cupy"), name)))
    cube = np.arange(8.0).reshape(2, 2, 2)
    arguments = {"trace": [cube], "polyval": [W[0], X]}.get(name, [cube, cube.T])

    def run():
        with redirect():
            return gpupickle.loads(data)(*arguments).get()

    np.testing.assert_array_equal(no_gpu(run), getattr(np, name)(*arguments))


EARLY = """
import cupy
pool = cupy.get_default_memory_pool()

def double(x, xp=cupy):
    pool.free_all_blocks()
    return (2 * xp.asarray(x)).get()
"""


def test_a_default_argument_and_the_pool_may_be_bound_before_the_scope(no_device, tmp_path):
    (tmp_path / "early_cupy.py").write_text(EARLY)

    def run():
        sys.path.insert(0, str(tmp_path))
        module = importlib.import_module("early_cupy")
        with redirect():
            doubled = module.double(X)
        return doubled, module.double.__defaults__[0] is sys.modules["cupy"]

    doubled, is_restored = no_device(run)
    np.testing.assert_array_equal(doubled, 2 * X)
    assert is_restored


def test_the_default_pool_is_saved_as_that_of_whoever_loads_it(one_gpu, no_gpu):
    def pool():
        return importlib.import_module("cupy").get_default_memory_pool()

    def used_after_saving_again():
        again = gpupickle.dumps(gpupickle.loads(data, redirect=True))
        return gpupickle.loads(again, redirect=True).used_bytes()

    data = one_gpu(lambda: gpupickle.dumps(pool()))
    assert one_gpu(lambda: gpupickle.loads(data) is pool())
    assert no_gpu(used_after_saving_again) == 0
