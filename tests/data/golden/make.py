"""Write the golden files of format 1 and mixin state 1. Only release 0.1.0 may write them.

tests/cudasim/run python -m tests.data.golden.make
"""

import pickle
import warnings
from pathlib import Path

import cupy
import jax
import joblib
import ml_dtypes
import numpy as np
import torch

import gpupickle
from gpupickle.format import framing
from gpupickle.mixin import state
from tests import models, nets
from tests.estimators import Ridge, X, Y

HERE = Path(__file__).parent
grid = np.arange(12.0).reshape(3, 4)
base = torch.tensor(grid).cuda()
values = {
    "numpy": [
        grid,
        grid[::-1, 1],
        np.float32(1.5),
        np.array([None]),
        grid.astype(ml_dtypes.bfloat16),
    ],
    "torch": [
        base,
        base[1],
        base.T,
        torch.tensor(grid).bfloat16().cuda(),
        torch.eye(2).to_sparse(),
    ],
    "cupy": cupy.asarray(np.asfortranarray(grid)),
    "jax": jax.numpy.arange(3),
    "generator": torch.Generator("cuda").manual_seed(7),
    "parallel": torch.nn.DataParallel(models.MLP().cuda()),
    "training": models.trained_on_gpus(),
    "net": models.PortableTied().spread(),
}
name = f"format{framing.VERSION}"
gpupickle.dump(values, HERE / f"{name}.pkl")
values["pieces"] = np.ones(5 << 20, np.uint8)
gpupickle.dump(values, HERE / f"{name}.pkl.gz", compress="gzip")
with warnings.catch_warnings(action="ignore"):
    namespace = {"__name__": "__main__"}
    gpupickle.dump(eval("lambda x: x + 1", namespace), HERE / f"{name}-code.pkl")

name = f"mixin{state.VERSION}"
model, model.optimizer = models.trained_on_gpus(models.PortableTied)
(HERE / f"{name}.pkl").write_bytes(pickle.dumps(model, 2))
joblib.dump(
    [nets.fitted_pipeline(device="cuda"), Ridge(library="cupy").fit(X, Y)], HERE / f"{name}.joblib"
)
