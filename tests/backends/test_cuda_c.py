"""CUDA C has no CPU form, and a redirect says so."""

import importlib

import pytest

from gpupickle import DeviceError, redirect


def test_an_extension_with_cuda_sources_is_refused(tmp_path):
    with redirect():
        extensions = importlib.import_module("torch.utils.cpp_extension")
        with pytest.raises(DeviceError, match=r"'fused'.*CUDA C"):
            extensions.load("fused", ["fused.cpp", tmp_path / "fused.cu"], build_directory=tmp_path)
        with pytest.raises(DeviceError, match=r"'inline'.*CUDA C"):
            extensions.load_inline("inline", "", "__global__ void f() {}", build_directory=tmp_path)


def test_pycuda_is_refused_as_an_import_that_code_can_do_without():
    with redirect(), pytest.raises(DeviceError, match=r"PyCUDA.*CUDA C") as refusal:
        importlib.import_module("pycuda.autoinit")
    assert isinstance(refusal.value, ImportError)
