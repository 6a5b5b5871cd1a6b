"""The ways to save and load, each with its defaults."""

import pickle

import joblib
import safetensors.torch
import torch

import gpupickle
from benchmarks.workloads import tensors_of


def pickle_dump(obj, path):
    with open(path, "wb") as file:
        pickle.dump(obj, file, pickle.HIGHEST_PROTOCOL)


def pickle_load(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def raw_write(obj, path):
    """The tensors' bytes and nothing else, on one thread."""
    with open(path, "wb") as file:
        for tensor in tensors_of(obj):
            file.write(tensor.detach().cpu().numpy().data)


SAVERS = {
    "gpupickle": gpupickle.dump,
    "torch": torch.save,
    "safetensors": safetensors.torch.save_file,
    "pickle": pickle_dump,
    "joblib": joblib.dump,
    "raw write": raw_write,
}
THEIR_LOADERS = {"pickle": pickle_load, "joblib": joblib.load}


def loaders(obj):
    """Each is named for the saver whose file it reads, then a comma and how."""
    options = {"weights_only": isinstance(obj, dict)}
    device = str(tensors_of(obj)[0].device)
    return {
        "gpupickle": gpupickle.load,
        "torch": lambda path: torch.load(path, **options),
        **THEIR_LOADERS,
        "torch, by gpupickle": gpupickle.load,
        "gpupickle, mmap": lambda path: gpupickle.load(path, mmap=True),
        "torch, mmap": lambda path: torch.load(path, mmap=True, **options),
        "safetensors, mmap": lambda path: safetensors.torch.load_file(path, device),
    }
