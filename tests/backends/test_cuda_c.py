"""CUDA C has no CPU form, and a redirect says so."""

import importlib

import pytest

import gpupickle
from gpupickle import DeviceError, redirect


def test_an_extension_with_cuda_sources_is_refused(tmp_path):
    with redirect():
        extensions = importlib.import_module("torch.utils.cpp_extension")
        with pytest.raises(DeviceError, match=r"'fused'.*CUDA C"):
            extensions.load("fused", ["fused.cpp", tmp_path / "fused.cu"], build_directory=tmp_path)
        with pytest.raises(DeviceError, match=r"'inline'.*CUDA C"):
            extensions.load_inline("inline", "", "__global__ void f() {}", build_directory=tmp_path)


@pytest.mark.parametrize("name", ["rotary_emb", "amp_C", "selective_scan_cuda", "json.ops_cuda"])
def test_an_absent_extension_is_refused_as_an_import_that_code_can_do_without(name):
    with redirect(), pytest.raises(DeviceError, match=f"{name}.*CUDA C") as refusal:
        exec(f"import {name}")
    assert isinstance(refusal.value, ModuleNotFoundError) and refusal.value.name == name


def test_a_load_says_so_too_and_a_namesake_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "needs_kernels.py").write_text("import xentropy_cuda_lib\nclass Net: ...")
    with pytest.raises(gpupickle.LoadError, match="CUDA C"):
        gpupickle.loads(b"cneeds_kernels\nNet\n.")
    (tmp_path / "own_cuda.py").write_text("import absent_package")
    with redirect(), pytest.raises(ImportError, match=r"^No module named 'absent_package'$"):
        importlib.import_module("own_cuda")


def test_pycuda_is_refused_as_an_import_that_code_can_do_without():
    with redirect(), pytest.raises(DeviceError, match=r"PyCUDA.*CUDA C") as refusal:
        importlib.import_module("pycuda.autoinit")
    assert isinstance(refusal.value, ImportError)
