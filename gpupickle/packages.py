"""The packages whose backends have a part in `redirect()`.

This is apart from the registry, since a run must know them before it has imported NumPy.
"""

# The packages that only fuse what torch has, and a module by which each is known from a namesake.
FUSED_PACKAGES = {
    "flash_attn": "flash_attn.flash_attn_interface",
    "xformers": "xformers._cpp_lib",
    "apex": "apex.normalization",
}
REDIRECTED_PACKAGES = [
    *("torch", "torch_utils", "cupy", "cupyx", "accelerate", "transformers"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
    *("triton", "numba", "pycuda"),
    *FUSED_PACKAGES,
]
