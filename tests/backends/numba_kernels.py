"""Kernels and a model, written as for a GPU. Those with signatures are compiled as it is read."""

import math

import numba
import numpy as np
from numba import cuda


@cuda.jit("int32(float64)", device=True)
def whole(x):
    return x


@cuda.jit
def scale(x, factor, out):
    at = cuda.grid(1)
    if at < len(x):
        out[at] = whole(x[at] * factor)


@numba.vectorize(["float32(float32, float32)", "float64(float64, float64)"], target="cuda")
def add_root(x, y):
    return x + math.sqrt(y)


@numba.guvectorize(["void(float64[:], float64, float64[:])"], "(n),()->()", target="cuda")
def total(row, start, out):
    out[0] = start
    for each in row:
        out[0] += each


class Model:
    def __init__(self):
        self.factor = 1.5

    def predict(self, x):
        out = cuda.device_array(len(x))
        scale[2, 2](cuda.to_device(total(x, 1.0)), self.factor, out)
        return add_root(out, np.float64(4)).copy_to_host()
