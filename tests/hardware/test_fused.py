"""The real flash-attn, xformers and apex give what their plain forms are held to."""

import importlib.util
import pickle

import pytest
import torch

import gpupickle
from tests.redirecting import fused

LAYERS = {
    "flash_attn.modules.mha:MHA": (64, 2),
    "flash_attn.modules.mha:FlashSelfAttention": (),
    "flash_attn.layers.rotary:RotaryEmbedding": (16,),
    "flash_attn.ops.triton.layer_norm:RMSNorm": (64,),
    "xformers.ops:SwiGLU": (64, 16),
    "apex.normalization:FusedLayerNorm": (64,),
    "apex.normalization:MixedFusedRMSNorm": (64,),
}


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    if package == "xformers" and not importlib.import_module(package)._has_cpp_library:
        pytest.skip("needs a build of xformers for this torch")


@pytest.mark.parametrize("name", fused.CASES)
def test_on_a_gpu(gpu, name):
    needs(name.partition(":")[0])
    gpu(fused.agree, name)


@pytest.mark.parametrize("name", LAYERS)
def test_a_plain_form_has_the_state_of_the_real_layer(gpu, no_gpu, name):
    def make():
        module, cls = name.split(":")
        with gpupickle.redirect():
            return pickle.dumps(getattr(importlib.import_module(module), cls)(*LAYERS[name]))

    def compare(plain):
        plain, real = pickle.loads(plain), pickle.loads(make())
        assert type(plain) is type(real)
        assert vars(plain).keys() >= vars(real).keys()
        torch.testing.assert_close(plain.state_dict(), real.state_dict(), atol=2, rtol=0)

    needs(name.partition(".")[0])
    gpu(compare, no_gpu(make))
