"""Triton's kernels run without a GPU, in its interpreter."""

import functools
import importlib
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gpupickle
from gpupickle import DeviceError, GPUPickleWarning, redirect
from gpupickle.redirecting.kernels import note_slowness

triton = pytest.importorskip("triton", minversion="3.5")
kernels = importlib.import_module("tests.backends.triton_kernels")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Triton kernels are running")]

X, Y = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))


def applied(function, x=X, y=Y):
    out = torch.empty_like(x)
    with redirect():
        kernels.apply[(1,)](x, y, out, 0.5, FUNCTION=function, num_warps=8)
    return out


FORMULAS = {
    "arithmetic": lambda x, y: -x * y + x * 2,
    "product": lambda x, y: (x.float() @ y.float()).to(x.dtype),
    "reductions": lambda x, y: x.float() - x.amax(1, True) + 17 * 256,
    "logic": lambda x, y: torch.where((x > 0) & (y <= 0), x.maximum(y), x.minimum(y)),
    "loop": lambda x, y: x - 0.5 - 0.5,  # a GPU rounds a quotient towards zero
    "library": lambda x, y: x.float().erf() + (x.float() + x.sign() / 2).trunc() + x.float() ** 2,
    "narrowed": lambda x, y: x.to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_kernel_computes_what_torch_does(name, dtype):
    x, y = X.to(dtype), Y.to(dtype)
    torch.testing.assert_close(
        applied(getattr(kernels, name), x, y), FORMULAS[name](x, y).to(dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_atomics_add_up(dtype):
    with redirect():
        counts = torch.zeros(2, dtype=dtype, device="cuda")
        kernels.count[(3,)](counts)
    assert counts.tolist() == [9, 9]


@pytest.mark.parametrize(("name", "what"), [("assembly", "inline assembly"), ("bessel", "j0")])
def test_what_the_interpreter_lacks_is_named(name, what):
    with pytest.raises(DeviceError, match=what):
        applied(getattr(kernels, name))


def test_a_tuned_kernel_trains_with_one_notice():
    note_slowness.cache_clear()
    with pytest.warns(GPUPickleWarning, match="Triton.*slow") as notices, redirect():
        x = torch.linspace(-1, 1, 7, device="cuda", requires_grad=True)
        kernels.Activate.apply(kernels.Activate.apply(x)).sum().backward()
    assert len(notices) == 1
    expected = torch.autograd.grad((x.tanh() + 1).tanh().sum(), x)[0]
    torch.testing.assert_close(x.grad, expected)
    assert kernels.activate.best_config.kwargs == {"BLOCK": 4}


def test_a_scope_leaves_triton_and_the_kernels_module_as_they_were():
    tl = triton.language
    owners = kernels, tl, tl.core, tl.standard, tl.tensor, kernels.libdevice, triton.JITFunction
    applied(kernels.arithmetic)
    before = [dict(vars(owner)) for owner in owners]
    applied(kernels.reductions)
    with redirect():
        kernels.Activate.apply(X)
    assert [dict(vars(owner)) for owner in owners] == before
    assert "np" not in vars(kernels)
    assert not kernels.activate.cache
    with pytest.raises(RuntimeError, match="active drivers"):
        kernels.count[(1,)](X)


def test_threads_launch_at_once():
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(applied, [kernels.product] * 6):
            torch.testing.assert_close(found, X @ Y)


def test_the_driver_gives_a_device_but_admits_to_a_gpu_only_if_it_is_pretended():
    driver = triton.runtime.driver
    with redirect():
        x = torch.zeros(2, device=driver.active.get_active_torch_device())
        assert triton.testing.do_bench(lambda: kernels.count[(1,)](x), warmup=0, rep=0) > 0
        with pytest.raises(RuntimeError, match="--pretend-gpu"):
            driver.active.get_current_target()
    with redirect(pretend_gpu=True):
        assert driver.active.get_current_target().backend == "cuda"


def test_a_compiled_function_may_launch_a_kernel():
    with redirect():
        compiled = torch.compile(lambda x: kernels.Activate.apply(x * 2) + 1, backend="aot_eager")
        torch.testing.assert_close(compiled(X[0]), (X[0] * 2).tanh() + 2)


@pytest.fixture
def authors(tmp_path, monkeypatch):
    """A module of kernels that can be taken away."""
    shutil.copy(kernels.__file__, tmp_path / "authors_kernels.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield functools.partial(importlib.import_module, "authors_kernels")
    sys.modules.pop("authors_kernels", None)


def test_a_model_takes_its_kernels_along(authors):
    model = authors().Net(16, 3)
    model.kernel = authors().activate
    expected = torch.nn.functional.linear(X, model.weight, model.bias).tanh() + 1
    data = gpupickle.dumps(model)
    torch.testing.assert_close(gpupickle.loads(data)(X), expected)
    Path(sys.modules.pop("authors_kernels").__file__).unlink()
    importlib.invalidate_caches()
    loaded = gpupickle.loads(data)
    torch.testing.assert_close(loaded(X), expected)
    torch.testing.assert_close(gpupickle.loads(gpupickle.dumps(loaded))(X), expected)


def test_the_kernels_that_a_release_stored():
    model = gpupickle.load(Path(__file__).parents[1] / "data/golden/0.3.0/triton.pkl")
    expected = torch.nn.functional.linear(X, model.weight, model.bias).tanh() + 1
    torch.testing.assert_close(model(X), expected)


def test_a_stored_kernel_still_compiles_for_a_gpu(authors, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    applied(kernels.reductions)  # which must leave the language as the compiler needs it
    kernel = gpupickle.loads(gpupickle.dumps(authors().activate), code="saved").fn.fn
    assert kernel is not authors().activate.fn.fn
    constants = {"BLOCK": 4, "EVEN": False}
    types = {"source": "*fp32", "target": "*fp32", "n": "i32"}
    source = triton.compiler.ASTSource(
        kernel, types | dict.fromkeys(constants, "constexpr"), constants
    )
    gpu = triton.backends.compiler.GPUTarget("cuda", 80, 32)
    assert ".entry activate" in triton.compile(source, target=gpu).asm["ptx"]


def test_a_load_notices_that_a_kernel_has_changed(authors):
    data = gpupickle.dumps(authors().Net(16, 3))
    file = Path(sys.modules.pop("authors_kernels").__file__)
    file.write_text(file.read_text().replace("tanh(x) + BY", "tanh(x) - 2 * BY"))
    with pytest.warns(GPUPickleWarning, match="shifted.* changed"):
        gpupickle.loads(data)


def test_a_gpu_that_is_here_is_left_to_triton(one_gpu):
    def run():
        import triton

        from tests.backends import triton_kernels

        class Reached(Exception):
            pass

        class Driver:
            def get_current_device(self):
                raise Reached

        triton.runtime.driver.set_active(Driver())
        try:
            with redirect(), pytest.raises(Reached):
                triton_kernels.count[(1,)](torch.empty(2, device="cuda"))
            with redirect("cpu"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                triton_kernels.count[(1,)](counts := torch.zeros(2, device="cuda"))
        finally:
            triton.runtime.driver.set_active(None)
        return counts.tolist()

    assert one_gpu(run) == [3, 3]
