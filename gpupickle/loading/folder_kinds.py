"""Tell from its files which tool wrote a folder, and read it as one object."""

import json
import posixpath
from collections.abc import Callable
from typing import Any

from gpupickle.errors import DamagedFileError, LoadError, as_damage, listing, require
from gpupickle.files.source import Source
from gpupickle.imports import ours
from gpupickle.loading.folder import (
    DISTRIBUTED_INDEX,
    MLFLOW_INDEX,
    SHARD_INDEX,
    Folder,
    naming_file,
)
from gpupickle.unpickling.session import Session

Read = Callable[[Source], Any]  # reads a file of any kind

# In the order in which Hugging Face's libraries look for them.
_HUGGING_FACE = [
    name + suffix
    for name in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
        *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
    )
    for suffix in ("", SHARD_INDEX)
]
# For each of MLflow's flavors, the field that names its model's file, or the folder that has it.
_MLFLOW_FIELDS = [
    ("pytorch", "model_data"),
    ("sklearn", "pickled_model"),
    ("transformers", "model_binary"),
    ("python_function", "python_model"),
    ("python_function", "data"),
]
_MLFLOW_FILES = ["model.pth", "model.pt2", "model.h5", *_HUGGING_FACE]


class UnknownFolderError(LoadError, IsADirectoryError):
    """A folder is no checkpoint of a known kind."""


def read_folder(folder: Folder, session: Session, read: Read) -> Any:
    name = folder.index or _main_file(folder)
    if name is None:
        return _read_ranks(folder, session)
    if name == DISTRIBUTED_INDEX:
        session.found("containers", "torch distributed checkpoint")
        return ours("backends.torch.distributed.read_checkpoint")(folder, session)
    session.found("containers", "MLflow folder" if name == MLFLOW_INDEX else "Hugging Face folder")
    if name == MLFLOW_INDEX:
        name = _mlflow_model(folder)
    if name.endswith(".pt2") and not session.is_lazy:
        raise LoadError(
            f"its model is a program, {name}: open that with torch.export.load, "
            "or get its arrays with gpupickle.weights"
        )

    def read_file(name: str) -> Any:
        with naming_file(name):
            return read(folder.keep(name) if session.is_lazy else folder.open(name))

    is_index = name.lower().endswith(".json")
    return _read_shards(folder, name, read_file) if is_index else read_file(name)


def _main_file(folder: Folder) -> str | None:
    """The file that holds a folder's model, or that says where it is."""
    if known := next(filter(folder.has, [MLFLOW_INDEX, *_HUGGING_FACE, DISTRIBUTED_INDEX]), None):
        return known
    indexes = [name for name in folder.names() if name.lower().endswith(SHARD_INDEX)]
    return indexes[0] if len(indexes) == 1 else None


def _read_ranks(folder: Folder, session: Session) -> Any:
    """Read a folder that has no index. Only the files of a sharded model can do without."""
    session.found("containers", "folder of ranks' files")
    whole = ours("backends.torch.distributed.read_ranks")(folder, session)
    if whole is not NotImplemented:
        return whole
    names = folder.names()
    raise UnknownFolderError(
        "it is a folder, but not one that Hugging Face, torch.distributed or MLflow wrote. "
        + (f"Name one of the things in it: {listing(names)}" if names else "It is empty")
    )


def _whole(folder: Folder, name: str) -> bytes:
    source = folder.open(name).spooled()
    return source.read(source.size or 0)


def _read_shards(folder: Folder, index: str, read_file: Callable[[str], Any]) -> dict[str, Any]:
    """Join the dicts in the files that an index names. It says which file counts for each name."""
    with as_damage(f"its {index} is not an index of shards"):
        listed = json.loads(_whole(folder, index))["weight_map"].items()
        shard_of = {name: posixpath.join(posixpath.dirname(index), file) for name, file in listed}
    if not shard_of:
        raise DamagedFileError(f"its {index} lists no arrays")
    shards = sorted({*shard_of.values()})
    folder.require(shards, index)
    found: dict[str, Any] = {}
    for shard in shards:
        entries = read_file(shard)
        if not isinstance(entries, dict):
            raise DamagedFileError(f"its shard {shard!r} holds no dict of arrays")
        found |= {name: x for name, x in entries.items() if shard_of.get(name, shard) == shard}
    if absent := [name for name in shard_of if name not in found]:
        shard = shard_of[absent[0]]
        absent = [name for name in absent if shard_of[name] == shard]
        raise DamagedFileError(f"its shard {shard!r} lacks {listing(absent)}, which {index} lists")
    return found


def _mlflow_model(folder: Folder) -> str:
    """The file that holds an MLflow folder's model. Its ``code`` folder is never imported."""
    yaml = require("yaml", "an MLflow folder", "PyYAML")
    with as_damage(f"its {MLFLOW_INDEX} is damaged"):
        flavors = yaml.safe_load(_whole(folder, MLFLOW_INDEX))["flavors"]
        names = [flavors.get(flavor, {}).get(field) for flavor, field in _MLFLOW_FIELDS]
    name = next((name for name in names if type(name) is str), None)
    if name is None or name.endswith(".skops"):
        raise LoadError(
            f"its model ({name or listing(list(flavors))}) is not stored as a pickle or as "
            "weights that gpupickle reads: open it with MLflow"
        )
    folder.check_inside(name, MLFLOW_INDEX)
    name = next(filter(folder.has, [name, *(f"{name}/{file}" for file in _MLFLOW_FILES)]), name)
    if not folder.has(name) and (others := folder.names(name)):
        raise LoadError(f"its folder {name!r} has no model that gpupickle reads: {listing(others)}")
    folder.require([name], MLFLOW_INDEX)
    return name
