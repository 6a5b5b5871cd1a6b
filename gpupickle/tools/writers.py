"""Write named arrays in the formats that other tools and languages read."""

import contextlib
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gpupickle.errors import SaveError, require
from gpupickle.files.progress import Progress
from gpupickle.format.strides import Array
from gpupickle.loading.array_files import SAFETENSORS_DTYPES
from gpupickle.loading.hdf5 import NAME_ATTRIBUTE

Arrays = dict[str, Array]

_HDF5_NAME = re.compile(r"(?!\.$)[^/\0]+")


def _write_safetensors(arrays: Arrays, file: Any, compress: bool, progress: Progress) -> None:
    """The format has no ties and no strides, so each name gets its own values, in C order."""
    library = require("safetensors.numpy", "writing a safetensors file")
    file.write(library.save({name: np.asarray(a, order="C") for name, a in arrays.items()}))


def _write_npz(arrays: Arrays, file: Any, compress: bool, progress: Progress) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")  # which has a fixed date
            member.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, array, allow_pickle=False)
            progress(array.nbytes)


def _write_hdf5(arrays: Arrays, file: Any, compress: bool, progress: Progress) -> None:
    h5py = require("h5py", "writing an HDF5 file")
    with contextlib.ExitStack() as stack:
        seeks = getattr(file, "mode", "") in ("rb+", "xb+")
        target = file if seeks else stack.enter_context(tempfile.TemporaryFile())
        with h5py.File(target, "w") as root:
            for number, (name, array) in enumerate(arrays.items()):
                codec = "gzip" if compress and array.size > 1 else None
                key = name if _HDF5_NAME.fullmatch(name) else f"{name.replace('/', '.')}#{number}"
                dataset = root.create_dataset(key.replace("\0", ""), data=array, compression=codec)
                if key != name:
                    dataset.attrs[NAME_ATTRIBUTE] = name
                progress(array.nbytes)
        if not seeks:
            target.seek(0)
            shutil.copyfileobj(target, file)


class Export(NamedTuple):
    write: Callable[[Arrays, Any, bool, Progress], None]
    holds: Callable[[np.dtype[Any]], bool]
    compresses: bool


def _is_numpys(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy" and not dtype.hasobject


EXPORTS = {
    ".safetensors": Export(
        _write_safetensors, lambda d: d.name in SAFETENSORS_DTYPES.values(), False
    ),
    ".npz": Export(_write_npz, _is_numpys, True),
    ".h5": Export(_write_hdf5, lambda d: _is_numpys(d) and d.kind in "biufcSV", True),
}
EXPORTS[".hdf5"] = EXPORTS[".h5"]


def fitted(arrays: Arrays, extension: str) -> Arrays:
    """The arrays in dtypes that a format has. Small floats and integers widen without loss."""
    holds, result, refused = EXPORTS[extension].holds, {}, []
    for name, array in arrays.items():
        dtype = array.dtype.newbyteorder("=")
        if not holds(dtype) and dtype.type.__module__ == "ml_dtypes":
            dtype = np.dtype("int8" if "int" in dtype.name else "float32")
            dtype = np.dtype("complex64") if "complex" in array.dtype.name else dtype
        if holds(dtype):
            result[name] = array.astype(dtype, copy=False)
        else:
            refused.append(f"{name} ({array.dtype})")
    if refused:
        raise SaveError(
            f"a {extension} file cannot hold {', '.join(refused)}; a .pkl or .npz file can"
        )
    return result
