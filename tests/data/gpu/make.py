"""Train on a physical GPU, and write the files here with what each run predicted.

PYTHONPATH=. python tests/data/gpu/make.py tests/data/gpu
"""

import json
import pickle
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import joblib
import torch

import gpupickle
from tests.hardware import runs

SAVERS = {
    "dump": gpupickle.dump,
    "pickle": lambda obj, path: path.write_bytes(pickle.dumps(obj)),
    "joblib": lambda obj, path: joblib.dump(obj, path, 3),
    "torch": torch.save,
}
FILES = {
    runs.Torch: ["dump", "pickle", "torch"],
    runs.Fused: ["dump"],
    runs.Capturable: ["pickle"],
    runs.Parallel: ["dump", "torch"],
    runs.Scaled: ["dump", "torch"],
    runs.Skorch: ["dump", "joblib"],
    runs.CuPy: ["dump", "pickle", "joblib"],
    runs.Jax: ["dump", "pickle"],
    runs.PortableTorch: ["pickle"],
    runs.PortableCuPy: ["joblib"],
    runs.PortableJax: ["pickle"],
}

folder, expected = Path(sys.argv[1]), {}
for cls, savers in FILES.items():
    run = runs.trained(cls)
    names = [f"{cls.__name__}.{saver}" for saver in savers]
    for name, saver in zip(names, savers):
        SAVERS[saver](run, folder / name)
    expected.update(dict.fromkeys(names, runs.future(run)[:, :4].round(6).tolist()))

packages = "torch", "cupy-cuda13x", "jax", "numpy", "skorch", "scikit-learn", "joblib"
writer = {"gpu": torch.cuda.get_device_name(), "python": platform.python_version()}
writer.update({name: version(name) for name in packages})
(folder / "writer.json").write_text(json.dumps(writer, indent=1) + "\n")
lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(rows)}" for name, rows in expected.items())
(folder / "expected.json").write_text(f"{{\n{lines}\n}}\n")
