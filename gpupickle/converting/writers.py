"""Write named arrays in the formats that other tools and languages read, a part at a time."""

import contextlib
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gpupickle.arrays.cast import Caster
from gpupickle.arrays.lazy import LazyArray, as_lazy, chunks, shape_of, slabs
from gpupickle.converting import torch_file
from gpupickle.errors import SaveError, listing, require, warn
from gpupickle.files.disk import write_all
from gpupickle.format.workers import Progress
from gpupickle.loading.array_files import FLOAT4, METADATA, NAME_ATTRIBUTE, SAFETENSORS_DTYPES
from gpupickle.loading.detect import NPY_MAGIC

Arrays = dict[str, LazyArray]

_HDF5_NAME = re.compile(r"(?!\.$)[^/]+")
_SAFETENSORS_CODES = {name: code for code, name in SAFETENSORS_DTYPES.items()}


class Job(NamedTuple):
    """What a writer needs beside the arrays and the file."""

    compress: bool
    metadata: Mapping[str, str]
    progress: Progress


def _copy(array: LazyArray, file: Any, progress: Progress) -> None:
    for chunk in chunks(array):
        write_all(file, chunk)
        progress(len(chunk))


def _write_safetensors(arrays: Arrays, file: Any, job: Job) -> None:
    """The format has no ties and no strides, so each name gets its own values, in C order.

    Its own library would need all the arrays in memory.
    """
    header: dict[str, Any] = {METADATA: job.metadata} if job.metadata else {}
    header |= dict.fromkeys(arrays)
    order, end = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize), 0  # for alignment
    for name in order:
        dtype, shape, _ = arrays[name].record.layout
        start, end = end, end + arrays[name].nbytes
        shape = (*shape[:-1], 2 * shape[-1]) if dtype == FLOAT4 else shape
        code = _SAFETENSORS_CODES[dtype]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write_all(file, memoryview(len(text).to_bytes(8, "little") + text))
    for name in order:
        _copy(arrays[name], file, job.progress)


def _write_npz(arrays: Arrays, file: Any, job: Job) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")  # which has a fixed date
            member.compress_type = zipfile.ZIP_DEFLATED if job.compress else zipfile.ZIP_STORED
            with archive.open(member, "w", force_zip64=True) as stream:
                stream.write(_npy_header(array))
                _copy(array, stream, job.progress)


def _npy_header(array: LazyArray) -> bytes:
    """NumPy's own functions would take the array too, or fail on the names of some fields."""
    fields = {"descr": npy.dtype_to_descr(array.dtype), "fortran_order": False}
    text = ascii({**fields, "shape": array.shape}).encode()
    text += b" " * (-(len(text) + 13) % 64) + b"\n"
    return NPY_MAGIC + b"\2\0" + len(text).to_bytes(4, "little") + text


def _write_hdf5(arrays: Arrays, file: Any, job: Job) -> None:
    h5py = require("h5py", "writing an HDF5 file")
    with contextlib.ExitStack() as stack:
        seeks = getattr(file, "mode", "") in ("rb+", "xb+")
        target = file if seeks else stack.enter_context(tempfile.TemporaryFile())
        with h5py.File(target, "w") as root:
            for number, (name, array) in enumerate(arrays.items()):
                key = name if _HDF5_NAME.fullmatch(name) else f"{name.replace('/', '.')}#{number}"
                _write_dataset(root, key, array, job)
                if key != name:
                    root[key].attrs[NAME_ATTRIBUTE] = name
        if not seeks:
            target.seek(0)
            shutil.copyfileobj(target, file)


def _write_dataset(root: Any, key: str, array: LazyArray, job: Job) -> None:
    dataset = None
    for box, slab in slabs(array):
        if dataset is None:
            is_packed = job.compress and slab.size > 1
            options = {"compression": "gzip", "chunks": shape_of(box)} if is_packed else {}
            dataset = root.create_dataset(key, array.shape, array.dtype, **options)
        dataset[box] = slab
        job.progress(slab.nbytes)


def _write_torch(arrays: Arrays, file: Any, job: Job) -> None:
    torch_file.write_tensors(arrays, file, job.progress)


class Export(NamedTuple):
    write: Callable[[Arrays, Any, Job], None]
    holds: Callable[[LazyArray], bool]
    bad_name: str  # a pattern for the names that it cannot have
    compresses: bool = False
    has_shards: bool = False


def _is_numpys(array: LazyArray) -> bool:
    dtype = array.dtype
    return dtype.type.__module__ == "numpy" and not (dtype.hasobject or array.is_raw)


def _is_safetensors(array: LazyArray) -> bool:
    dtype, shape, _ = array.record.layout
    return array.is_numeric and dtype in _SAFETENSORS_CODES and bool(shape or dtype != FLOAT4)


_NOT_UTF8 = r"[\ud800-\udfff]"
TORCH = Export(_write_torch, torch_file.is_tensor_dtype, "(?!)", has_shards=True)
_HDF5 = Export(
    _write_hdf5, lambda a: _is_numpys(a) and a.dtype.kind in "biufcSV", rf"\0|{_NOT_UTF8}", True
)
EXPORTS = {
    ".safetensors": Export(
        _write_safetensors, _is_safetensors, rf"\A{METADATA}\Z|{_NOT_UTF8}", has_shards=True
    ),
    ".npz": Export(_write_npz, _is_numpys, rf"\0|{_NOT_UTF8}", True),
    **dict.fromkeys((".h5", ".hdf5"), _HDF5),
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin"), TORCH),
}


def fitted(arrays: Mapping[str, Any], texts: list[str], extension: str) -> Arrays:
    """The arrays in dtypes that a format has. Small floats and integers widen without loss.

    Text that it cannot hold is left out with a warning, as are the arrays named in `texts`.
    """
    export, cast = EXPORTS[extension], Caster()
    result, refused, texts = {}, [], [*texts]
    for name, stored in arrays.items():
        array = as_lazy(stored)
        if array.is_numeric and not array.dtype.isnative:
            array = cast(array, array.dtype.newbyteorder("="))
        if not export.holds(array) and array.dtype.type.__module__ == "ml_dtypes":
            kind = next((k for k in ("int", "complex") if k in array.dtype.name), "")
            array = cast(array, np.dtype({"int": "int8", "complex": "complex64"}.get(kind, "f4")))
        if export.holds(array):
            result[name] = array
        elif array.dtype.kind in "SUT":
            texts.append(name)
        else:
            refused.append(
                f"{name} ({array.record.layout.dtype if array.is_raw else stored.dtype})"
            )
    refused += [f"the name {name!r}" for name in result if re.search(export.bad_name, name)]
    if refused:
        raise SaveError(f"a {extension} file cannot hold {', '.join(refused)}; a .pkl file can")
    if texts:
        warn(f"a {extension} file cannot hold this text, which was left out: {listing(texts, 50)}")
    return result
