"""Warn of a file name that promises a format which `dump` does not write."""

import os

from gpupickle.errors import warn

_CODECS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "lzma",
    ".lz4": "lz4",
    ".zst": "zstd",
}
_WRITERS = {
    **dict.fromkeys((".safetensors", ".npz", ".h5", ".hdf5"), "gpupickle.convert"),
    ".npy": "numpy.save",
    ".keras": "Keras's model.save",
    ".onnx": "an exporter such as torch.onnx.export",
    ".json": "json.dump",
    ".zip": "the zipfile module",
}


def check_suffix(path: str | os.PathLike[str], codec: str | None) -> None:
    """Warn if the program that reads such names could not read this file."""
    name = os.path.basename(os.fsdecode(path))
    _, suffix = os.path.splitext(name.lower())
    if suffix in _CODECS and _CODECS[suffix] != codec:
        warn(f"{name} is not compressed as its name says: pass compress={_CODECS[suffix]!r}")
    if suffix in _WRITERS:
        warn(
            f"{name} is a pickle, whatever its name says: {_WRITERS[suffix]} writes {suffix} files"
        )
