"""Write gpu_model.pkl: a small classifier of CuPy arrays, saved by plain pickle.

The shipped copy was written by the real CuPy, on a simulated GPU:

    tests/cudasim/run python examples/make_gpu_model.py
"""

import pickle
from pathlib import Path

import cupy
import numpy as np

CENTRES = {"north": (0, 4), "east": (4, 0), "south": (0, -4)}

random = np.random.default_rng(0)
x = np.concatenate([random.normal(centre, 1, (50, 2)) for centre in CENTRES.values()])
y = np.repeat(np.eye(len(CENTRES)), 50, axis=0)
solution = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y, rcond=None)[0].astype("float32")

model = {
    "weight": cupy.asarray(solution[:-1]),
    "bias": cupy.asarray(solution[-1]),
    "labels": list(CENTRES),
}
Path(__file__).with_name("gpu_model.pkl").write_bytes(pickle.dumps(model))
