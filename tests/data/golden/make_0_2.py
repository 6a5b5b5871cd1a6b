"""Write the golden files of what release 0.2.0 added. Only that release may write them.

tests/cudasim/run python -m tests.data.golden.make_0_2
"""

import pickle
from pathlib import Path

import cupy
import joblib
import numpy as np
import torch

import gpupickle
from tests import models, nets
from tests.estimators import Ridge, X, Y

HERE = Path(__file__).parent
grid = np.arange(12.0).reshape(3, 4)

model, model.optimizer = models.trained_on_gpus(models.PortableTied)
(HERE / "mixin2.pkl").write_bytes(pickle.dumps(model, 2))
joblib.dump(
    [nets.fitted_pipeline(device="cuda"), Ridge(library="cupy").fit(X, Y)], HERE / "mixin2.joblib"
)
first, second = models.PortableTied().spread(), models.PortableTied().spread()
second.body = first.body
pair = models.PortablePair(torch.tensor(grid).cuda(), "cuda:0")
(HERE / "mixin2-sharing.pkl").write_bytes(pickle.dumps([first, second, pair]))

net = models.MLP()  # the simulator runs no kernels
net.grid, net.row = grid, np.lib.stride_tricks.as_strided(grid[1], writeable=False)
gpupickle.dump(net, HERE / "format1-example.pkl", example=models.FEATURES)

with gpupickle.portable():
    values = [cupy.asarray(grid), torch.tensor(grid).cuda(), torch.device("cuda:1")]
    (HERE / "portable.pkl").write_bytes(pickle.dumps(values))
