"""The weights in torch's stored programs: TorchScript archives, and those of `torch.export`.

These readers serve the calls that run no code. Each gives a dict by ``state_dict`` key.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import LoadError, as_damage
from gpupickle.format.strides import Layout, itemsize
from gpupickle.loading import detect
from gpupickle.loading.archives import export_folder
from gpupickle.loading.members import Zip
from gpupickle.objects.arrays import CONSTANTS, named_arrays
from gpupickle.unpickling.session import Session

# By the numbers that `torch.export` gives them.
_DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32"), 1)),
    **dict(enumerate(("float64", "complex32", "complex64", "complex128", "bool", "bfloat16"), 8)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"), 28)),
    **dict(enumerate(("float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"), 32)),
}
# A member that has a model's weights or constants: since torch 2.9, in 2.8, and before that.
_TABLES = (
    r"data/(?P<kind>weights|constants)/(?P<model>[^/]+)_(?P=kind)_config\.json",
    r"data/(?P<kind>weights|constants)/(?P<model>[^/]+)\.pt",
    r"serialized_(?P<kind>state_dict|constants)(?P<model>)\.(pt|json)",
)


def script_weights(module: Any, constants: Any) -> dict[str, Any]:
    """The tensors of a scripted module, and those that tracing or freezing put in its code."""
    with as_damage("its TorchScript module is damaged"):
        found = named_arrays(module)
        in_code = named_arrays({CONSTANTS: {f"c{n}": x for n, x in enumerate(constants)}})
    return {
        # A recurrent layer lists its weights twice, and a traced number becomes a tensor.
        **{name: array for name, array in found.items() if "._flat_weights." not in f".{name}"},
        **{name: array for name, array in in_code.items() if array.shape},
    }


def read_export(archive: Zip, session: Session) -> dict[str, Any]:
    """Read a ``.pt2`` file's weights. With several models, each name begins with its model's."""
    folder = export_folder(archive.names) or ""
    tables = [
        (name, match["kind"], match["model"])
        for name in archive.names
        for pattern in _TABLES
        if (match := re.fullmatch(pattern, name.removeprefix(folder)))
    ]
    if not tables:
        raise LoadError("it is a torch.export archive whose weights are only in compiled code")
    if (
        f"{folder}byteorder" in archive.names
        and archive.open(f"{folder}byteorder").head() == b"big"
    ):
        raise LoadError("it is a big-endian torch.export archive, which gpupickle cannot read")
    has_several = len({model for _, _, model in tables}) > 1
    found = {}
    with as_damage("its table of weights is damaged"):
        for member, kind, model in sorted(tables, key=lambda table: table[1] == "constants"):
            start = f"{model}." * has_several + f"{CONSTANTS}." * (kind == "constants")
            arrays = named_arrays(dict(_entries(archive, member, session)))
            found.update({start + name: array for name, array in arrays.items()})
    return found


def _entries(archive: Zip, member: str, session: Session) -> Iterator[tuple[str, Any]]:
    source = archive.open(member)
    if not member.endswith("_config.json"):
        yield from detect.read(source, session)[0].items() if source.size else ()
        return
    storages: dict[str, Any] = {}
    for name, entry in json.loads(source.read(source.size or 0))["config"].items():
        path = f"{member.rpartition('/')[0]}/{entry['path_name']}"
        if not entry["use_pickle"]:
            storages[path] = storages.get(path) or archive.read(path)
            yield name, _tensor(storages[path], entry["tensor_meta"], session)
        elif entry["tensor_meta"] is not None:  # a subclass. Anything else is no tensor
            yield name, detect.read(archive.open(path), session)[0]


def _tensor(storage: LazyArray, meta: dict[str, Any], session: Session) -> Any:
    dtype, device = _DTYPES[meta["dtype"]], meta["device"]
    shape = tuple(length["as_int"] for length in meta["sizes"])
    strides = tuple(stride["as_int"] * itemsize(dtype) for stride in meta["strides"])
    offset = 0 if 0 in shape else meta["storage_offset"]["as_int"] * itemsize(dtype)
    if type(offset) is not int:
        raise ValueError(f"no tensor begins at {offset!r:.40}")
    block = session.placer.block(storage, "torch", f"{device['type']}:{device['index'] or 0}")
    return block.view(Layout(dtype, shape, strides), offset)
