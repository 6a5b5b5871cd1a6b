"""Write a file as `torch.save` does, without torch: a zip of one pickle and its storages."""

import io
import struct
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.memory import address_of
from gpupickle.format.framing import ALIGNMENT, PIECE
from gpupickle.format.workers import Progress
from gpupickle.tools.torch_pickle import Storages, TorchPickler
from gpupickle.unpickling.allowed import STORAGE_TYPES

_DTYPES = {
    *STORAGE_TYPES.values(),
    *("uint16", "uint32", "uint64", "complex32", "float8_e8m0fnu"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
}
_HEADERS = 30 + 4 + 20  # before a member's bytes: its own, our padding's, and zip64's


def is_tensor_dtype(array: LazyArray) -> bool:
    return array.is_raw or (array.is_numeric and array.record.layout.dtype in _DTYPES)


def write_tensors(arrays: Mapping[str, LazyArray], file: Any, progress: Progress) -> None:
    """Write a dict of tensors, whatever library the arrays had."""

    def as_tensor(array: LazyArray) -> LazyArray:
        strides = array.record.layout.strides
        if any(stride < 0 or stride % array.dtype.itemsize for stride in strides):
            array = array.mapped(np.asarray)
        return LazyArray(array.record._replace(library="torch"))

    write_object({name: as_tensor(array) for name, array in arrays.items()}, file, progress)


def write_object(
    obj: Any, file: Any, progress: Progress, substitute: Callable[[Any], Any] = lambda obj: obj
) -> None:
    """Write an object made of stand-ins and lazy arrays. Each part goes through `substitute`."""
    storages = Storages()
    TorchPickler(_Nowhere(), storages, substitute).dump(obj)  # to learn what shares memory
    packing = storages.pack()
    buffer = np.empty(PIECE, np.uint8)
    with zipfile.ZipFile(file, "w") as archive:
        with _open(archive, "data.pkl") as member, io.BufferedWriter(member) as buffered:
            TorchPickler(buffered, storages, substitute).dump(obj)
        for number, payload in enumerate(packing.payloads):
            with _open(archive, f"data/{number}") as member:
                for start in range(0, payload.nbytes, PIECE):
                    piece = buffer[: payload.nbytes - start]
                    packing.fetch(number, start, address_of(piece), piece.size)
                    member.write(piece.data)
                    progress(piece.size)
        for name, text in ("byteorder", b"little"), ("version", b"3\n"):
            with _open(archive, name) as member:
                member.write(text)


def _open(archive: zipfile.ZipFile, name: str) -> Any:
    """Begin a member whose bytes are aligned, so that torch can map them."""
    member = zipfile.ZipInfo(f"archive/{name}")
    padding = -(archive.start_dir + len(member.filename) + _HEADERS) % ALIGNMENT
    member.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
    stream: IO[bytes] = archive.open(member, "w", force_zip64=True)
    return stream


class _Nowhere:
    def write(self, data: bytes) -> None:
        """Discard the bytes."""
