"""Write one small file of each container, for the fuzzer: python -m tests.data.make_seeds"""

import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import torch.distributed.checkpoint

from tests.fuzz.target import FILE, bundled
from tests.loading.test_other_files import WRITERS, npy, tarred

obj = {"net": torch.nn.Linear(2, 1), "a": np.ones(2, "i1,f2"), "d": torch.device("cuda")}
names = "pickle 0", "pickle 4", "CRLF 2", "zlib", "torch zip", "joblib", "ours"
files = {name.replace(" ", "-"): WRITERS[name](obj) for name in names}
files["torch-legacy"] = WRITERS["torch legacy"](obj["net"].state_dict())
files["safetensors"] = safetensors.numpy.save({"a": np.ones(2)})
files["npy"] = npy(np.array([np.ones(1), None], object))
files["tar"] = tarred({"a": npy(np.ones(2))})[:2048]


def members(data, *unread):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if not any(part in name for part in unread)]
        return bundled({name: archive.read(name) for name in names})


torch.export.save(torch.export.export(obj["net"], (torch.ones(2),)), exported := io.BytesIO())
files["pt2"] = members(exported.getvalue(), "/models/", "/sample_inputs/")
files["torchscript"] = members(torch.jit.script(obj["net"]).save_to_buffer(), "/code/")
index = b'{"weight_map": {"a": "one"}}'
files["shards"] = bundled({"model.safetensors.index.json": index, "one": files["safetensors"]})
flavors = b"flavors:\n  sklearn:\n    pickled_model: one\n"
files["mlflow"] = bundled({"MLmodel": flavors, "one": files["safetensors"]})
with tempfile.TemporaryDirectory() as folder:
    torch.distributed.checkpoint.save({"m": {"w": torch.ones(2)}, "n": [1]}, checkpoint_id=folder)
    files["distributed"] = bundled(
        {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    )
np.savez_compressed(packed := io.BytesIO(), a=np.ones(2))
files["npz-deflated"] = packed.getvalue()
for name, data in files.items():
    (Path(__file__).parent / ("bundles" if data.startswith(FILE) else "seeds") / name).write_bytes(
        data
    )
