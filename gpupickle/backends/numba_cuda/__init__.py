"""Numba's kernels for CUDA: how they are saved, and how they run without a GPU."""
