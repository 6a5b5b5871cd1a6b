"""The packages whose backends have a part in `redirect()`.

This is apart from the registry, since a run must know them before it has imported NumPy.
"""

REDIRECTED_PACKAGES = [
    *("torch", "torch_utils", "cupy", "cupyx", "accelerate", "transformers"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
    *("triton", "numba", "pycuda"),
]
