"""Where xformers is installed, its own classes are used, and only its kernels are replaced."""

import pickle

import pytest
import torch

import gpupickle
from tests.redirecting import fused
from tests.support.savers import torch_saved
from tests.support.workers import fresh

ops = pytest.importorskip("xformers.ops")
from tests.libraries.xformers_net import Net, memory_efficient_attention  # noqa: E402


@pytest.mark.parametrize("name", fused.of_package("xformers"))
def test_it_agrees_with_the_naive_formula(name):
    gpupickle.redirect()(fused.agree)(name)


def test_a_probe_finds_it_and_outside_a_scope_it_is_as_it_was():
    x = torch.ones(1, 2, 1, 8)
    with gpupickle.redirect():
        try:
            import xformers.ops as found
        except ImportError:
            found = None
        assert found is ops and torch.equal(memory_efficient_attention(x, x, x), x)
    with pytest.raises(NotImplementedError, match="No operator found"):
        memory_efficient_attention(x, x, x)


def test_on_a_gpu_it_is_left_alone():
    def run():
        x = torch.ones(1, 2, 1, 8)
        with gpupickle.redirect(), pytest.raises(NotImplementedError, match="No operator found"):
            memory_efficient_attention(x, x, x)
        with gpupickle.redirect("cpu"):
            assert torch.equal(memory_efficient_attention(x, x, x), x)

    # Its Triton kernels are for an older Triton.
    fresh(run, gpus=1, env={"XFORMERS_FORCE_DISABLE_TRITON": "1"})


def test_a_model_goes_to_a_machine_without_it_and_comes_back(no_gpu):
    def away(data):
        model = gpupickle.loads(data)
        return model(x), gpupickle.dumps(model)

    model, x = Net(), torch.randn(1, 5, 2, 8)
    with gpupickle.redirect():
        expected = model(x)
    found, again = no_gpu(away, data := gpupickle.dumps(model))
    back = gpupickle.loads(again)
    assert type(back.mix) is ops.SwiGLU and type(back.masks[0]) is ops.LowerTriangularMask
    for each in found, gpupickle.loads(data)(x), back(x):
        torch.testing.assert_close(each, expected)


@pytest.mark.parametrize("save", [pickle.dumps, torch_saved])
def test_other_tools_files_of_its_masks_load_without_it(no_gpu, save):
    def away(data):
        return [mask.materialize((1, 2, 5, 5)) for mask in gpupickle.loads(data)]

    masks = Net().masks
    expected = [mask.materialize((1, 2, 5, 5)) for mask in masks]
    torch.testing.assert_close(no_gpu(away, save(masks)), expected)
