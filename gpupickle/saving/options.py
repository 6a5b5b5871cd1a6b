"""The caller's choices for a save, checked once."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from gpupickle.errors import OptionError, warn
from gpupickle.files.compression import Compress, codec_for
from gpupickle.files.open import File, StorageOptions
from gpupickle.format.framing import PROTOCOL

BufferCallback = Callable[[Any], Any]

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


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """What steers a save. The fields are `dump`'s arguments."""

    protocol: int | None = None
    compress: Compress = None
    fsync: bool | None = None
    by_value: bool = True
    keep_globals: Collection[str] = ()
    unwrap: bool = False
    gather: bool = False
    progress: bool = False
    storage_options: StorageOptions = None
    example: Any = None
    fix_imports: bool = True
    buffer_callback: BufferCallback | None = None

    def __post_init__(self) -> None:
        protocol = self.protocol
        if not (protocol is None or (isinstance(protocol, int) and protocol <= PROTOCOL)):
            raise OptionError(f"protocol must be None or a whole number up to 5, not {protocol!r}")
        keep = self.keep_globals
        is_listed = isinstance(keep, Collection) and not isinstance(keep, str)
        if not (is_listed and all(type(name) is str for name in keep)):
            raise OptionError("keep_globals must be a list of names, as ['X_train'] is")
        if self.buffer_callback is not None and self.protocol_number < PROTOCOL:
            raise OptionError("buffer_callback needs protocol 5")
        if self.is_plain and (self.gather or self.example is not None):
            raise OptionError(
                "gather and example need our own format: leave protocol and buffer_callback out"
            )

    @property
    def protocol_number(self) -> int:
        return PROTOCOL if self.protocol is None or self.protocol < 0 else int(self.protocol)

    @property
    def is_plain(self) -> bool:
        """Whether the file is to be an ordinary pickle, and not of our own format."""
        return self.buffer_callback is not None or self.protocol_number < PROTOCOL

    def check_name(self, file: File) -> None:
        """Warn if a file's name promises a format that it will not have."""
        if not isinstance(file, str | os.PathLike):
            return
        name = os.path.basename(os.fsdecode(file))
        _, suffix = os.path.splitext(name.lower())
        if suffix in _CODECS and _CODECS[suffix] != codec_for(self.compress):
            warn(f"{name} is not compressed as its name says: pass compress={_CODECS[suffix]!r}")
        if writer := _WRITERS.get(suffix):
            warn(f"{name} is a pickle, whatever its name says: {writer} writes {suffix} files")
