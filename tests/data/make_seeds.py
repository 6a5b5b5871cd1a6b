"""Write one small file of each container, for the fuzzer: python -m tests.data.make_seeds"""

from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from tests.loading.test_other_files import WRITERS, npy, tarred

obj = {"net": torch.nn.Linear(2, 1), "a": np.ones(2, "i1,f2"), "d": torch.device("cuda")}
names = "pickle 0", "pickle 4", "CRLF 2", "zlib", "torch zip", "joblib", "ours"
files = {name.replace(" ", "-"): WRITERS[name](obj) for name in names}
files["torch-legacy"] = WRITERS["torch legacy"](obj["net"].state_dict())
files["safetensors"] = safetensors.numpy.save({"a": np.ones(2)})
files["npy"] = npy(np.array([np.ones(1), None], object))
files["tar"] = tarred({"a": npy(np.ones(2))})[:2048]
for name, data in files.items():
    (Path(__file__).parent / "seeds" / name).write_bytes(data)
