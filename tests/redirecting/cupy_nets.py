"""Models whose module imports CuPy, and uses it, at its top. Each doubles its input."""

import cupy as cp
import cupyx.scipy.sparse
import numpy as np
import scipy.sparse

import gpupickle

ZERO = cp.asarray(np.zeros(2, "float32"))
TWICE = 2 * np.eye(2, dtype="float32")


class Dense:
    def __init__(self):
        self.weights = cp.asarray(TWICE)

    def predict(self, x):
        return cp.asnumpy(cp.asarray(x) + ZERO) @ self.weights.get()


class Sparse:
    def __init__(self):
        self.weights = cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(TWICE))

    def predict(self, x):
        return (self.weights @ cp.asarray(x)).get() @ self.weights.get() / 2


class Settings(Dense):
    def __init__(self):
        super().__init__()
        self.xp, self.device, self.activation = cp, cp.cuda.Device(0), cp.abs

    def predict(self, x):
        with self.device:
            return self.activation(self.xp.asarray(x) @ self.weights).get()


class Mixed(gpupickle.PortableNet, Dense):
    pass
