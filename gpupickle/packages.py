"""The kinds of device, and the packages that have a part in `redirect()`.

This is apart from the registry, since a run must know them before it has imported NumPy.
"""

import re

ACCELERATORS = ("cuda", "mps", "xpu", "tpu", "xla", "hpu", "mtia", "npu", "mlu", "musa", "opencl")
DEVICE_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}(:\d{1,4})?")

# The packages that only fuse what torch has, and a module by which each is known from a namesake.
FUSED_PACKAGES = {
    "flash_attn": "flash_attn.flash_attn_interface",
    "xformers": "xformers._cpp_lib",
    "apex": "apex.normalization",
}
# Extensions in CUDA C that programs import by name.
_CUDA_EXTENSIONS = {
    *("rotary_emb", "dropout_layer_norm", "xentropy_cuda_lib", "fused_dense_lib", "ft_attention"),
    *("fused_softmax_lib", "flash_attn_interface", "flash_attn_3"),  # flash-attn's
    *("amp_C", "apex_C", "syncbn", "fast_layer_norm", "fast_multihead_attn", "fmhalib"),  # apex's
    *("MultiScaleDeformableAttention", "diff_gaussian_rasterization", "simple_knn", "tinycudann"),
    *("awq_inference_engine", "exllama_kernels", "exllamav2_kernels"),
}
REDIRECTED_PACKAGES = [
    *("torch", "torch_utils", "cupy", "cupyx", "accelerate", "transformers"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
    *("triton", "numba", "pycuda"),
    *FUSED_PACKAGES,
]


def is_known_device(name: str) -> bool:
    return bool(DEVICE_NAME.fullmatch(name)) and name.partition(":")[0] in ("cpu", *ACCELERATORS)


def is_cuda_extension(package: str) -> bool:
    return package in _CUDA_EXTENSIONS or package.endswith("_cuda")
