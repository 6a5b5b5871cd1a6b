"""Write the files that name parts of gpupickle 0.1.0. Only that release can write them.

PYTHONPATH=<a checkout of 0.1.0> python tests/data/golden/make_names.py
"""

import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from gpupickle.parcels import Packer

import gpupickle
from gpupickle import dump, load, portable, weights
from gpupickle.ray import _Code

HERE = Path(__file__).parent
PUBLIC = {name: getattr(gpupickle, name) for name in gpupickle.__all__ if name != "__version__"}
warnings.simplefilter("ignore")


class Net(gpupickle.PortableNet):
    def __init__(self):
        self.parameters = np.arange(3.0)

    def through_a_file(self, path):
        dump(self, path)
        with portable():
            return weights(load(path))

    def public_names(self):
        return PUBLIC_TUPLE

    def summary(self):
        """cloudpickle takes each of these attributes for a submodule that has to be imported."""
        self.state = self.memory = self.source = "{}".format(gpupickle.__name__)
        return self.parameters.sum()


PUBLIC_TUPLE = tuple(PUBLIC.items())
dump(Net(), HERE / "names-in-code.pkl")
(HERE / "names-in-code.cloudpickle").write_bytes(cloudpickle.dumps(Net()))

del PUBLIC["Missing"]  # which that release could save only within code
dump(PUBLIC, HERE / "names-in-graph.pkl")

packer = Packer({"w": torch.arange(3.0)}, ("ray",))
(HERE / "names-in-transport.pkl").write_bytes(pickle.dumps([packer.pack(), _Code(len)], 4))

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import gpupickle
gpupickle.dump(gpupickle.load(sys.argv[1], missing="stub"), sys.argv[1])
"""
path = HERE / "names-without-torch.pkl"
torch.save({"kind": torch.nn.Parameter, "w": torch.nn.Parameter(torch.arange(3.0))}, path)
subprocess.run([sys.executable, "-c", WITHOUT_TORCH, path], check=True, cwd=HERE)
