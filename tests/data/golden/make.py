"""Write a release's golden files, in a folder named for it. Only that release may write them.

PYTHONPATH=<a checkout of the release>:. tests/cudasim/run python tests/data/golden/make.py

For 0.3.0 on, also run make_source.py with the target ``<the folder>/source.pkl.xz``. The checkout
must hold the package alone, so that the tests' models are taken from here.
"""

import pickle
import warnings
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import cupy
import jax
import joblib
import ml_dtypes
import numpy as np
import torch

import gpupickle
from tests import models, nets
from tests.estimators import Ridge, X, Y

HERE = Path(__file__).parent / gpupickle.__version__
HERE.mkdir()
warnings.simplefilter("ignore")  # of stored code, and of ties that the release does not keep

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
gpupickle.dump(values, HERE / "format.pkl")
values["pieces"] = np.ones(5 << 20, np.uint8)
gpupickle.dump(values, HERE / "format.pkl.gz", compress="gzip")
gpupickle.dump(eval("lambda x: x + 1", {"__name__": "__main__"}), HERE / "format-code.pkl")

model, model.optimizer = models.trained_on_gpus(models.PortableTied)
(HERE / "mixin.pkl").write_bytes(pickle.dumps(model, 2))
joblib.dump(
    [nets.fitted_pipeline(device="cuda"), Ridge(library="cupy").fit(X, Y)], HERE / "mixin.joblib"
)


def net(**parts):
    made, _ = models.trained_on_gpus(models.PortableTied)
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def owner(count, **parts):
    """An ordinary object, whose nets share a layer and refer back to it."""
    made = SimpleNamespace(nets=[net() for _ in range(count)], **parts)
    for each in made.nets:
        each.owner, each.body = made, made.nets[0].body
    return made


outer, table = net(inner=net()), torch.tensor(grid).cuda()
ties = {
    "owner of one": owner(1),
    "inner": [outer, outer.inner],
    "views": [net(rows=table), net(rows=table[1:])],
    "state": net().__getstate__(),
    "owner": owner(2),
    "owned": owner(2).nets[1],
}
(HERE / "ties.pickle").write_bytes(pickle.dumps(ties))
joblib.dump(ties, HERE / "ties.joblib")
torch.save(ties, HERE / "ties.torch")
gpupickle.dump(ties, HERE / "ties.dump")

# A release leaves some of these arrays to the other pickler, so only `load` opens them on a CPU.
beside = {
    "optimizer": models.trained_on_gpus(models.PortableTied),
    "owner": owner(1, grid=torch.tensor(grid).cuda()),
    "items": models.PortableDict(grid=torch.tensor(grid).cuda()),
    "arguments": models.PortablePair(torch.tensor(grid).cuda(), "cuda:0"),
}
(HERE / "beside.pickle").write_bytes(pickle.dumps(beside))

SCRIPT = """
import gpupickle, torch
from tests import models

SHIFT = torch.tensor([1.0, 2.0]).cuda()

class Settings:
    scale: float = 2.0

class Scaled(gpupickle.PortableNet, models.MLP):
    def __init__(self, power):
        super().__init__()
        self.settings, self.finish = Settings(), lambda y: y**power

    @property
    def scale(self):
        return self.settings.scale

    def forward(self, x):
        return self.finish(super().forward(x) * self.scale + SHIFT)
"""
exec(SCRIPT, script := {"__name__": "__main__"})
gpupickle.dump(script["Scaled"](3).cuda(), HERE / "code.dump")
with gpupickle.portable():
    (HERE / "code.cloudpickle").write_bytes(cloudpickle.dumps(script["Scaled"](3).cuda()))
(HERE / "code-in-net.pickle").write_bytes(pickle.dumps(net(part=script["Scaled"](3).cuda())))
