"""Files that are little more than arrays: NumPy's ``.npy``, and safetensors."""

import io
import json
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from gpupickle.arrays.allocate import allocate
from gpupickle.errors import DamagedFileError, LoadError
from gpupickle.files.source import Source
from gpupickle.format.strides import Array, Layout, extent, view
from gpupickle.unpickling.safe_loop import machine_for
from gpupickle.unpickling.session import Session

SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_LONGEST_HEADER = 100_000_000  # the safetensors library's own limit
_WORTH_SKIPPING = 1 << 16


def read_bytes(source: Source, session: Session, nbytes: Any) -> Array:
    """The next bytes as a writable array; all zeros if this load wants no values."""
    if type(nbytes) is not int or nbytes < 0:
        raise DamagedFileError(f"it declares an array of {nbytes!r} bytes")
    source.need(nbytes)
    policy = session.policy
    try:
        if not (policy.values or policy.verifies) and nbytes > _WORTH_SKIPPING:
            source.seek(source.position + nbytes)
            return np.zeros(nbytes, np.uint8)  # which takes no memory until it is written to
        host = allocate(nbytes)
    except (MemoryError, OverflowError, ValueError) as error:
        raise LoadError(
            f"it declares an array of {nbytes:,} bytes, for which there is no room"
        ) from error
    source.readinto(host)
    return host


def read_array(source: Source, session: Session, shape: Any, dtype: Any, order: Any) -> Array:
    """The elements of an array, or for one of objects, a pickle of it."""
    if not isinstance(dtype, np.dtype) or any(type(n) is not int or n < 0 for n in shape):
        raise DamagedFileError(f"no array has shape {shape!r} and dtype {dtype!r}")
    if dtype.hasobject:
        objects: Array = machine_for(source, session).load()
        return objects
    data = read_bytes(source, session, math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, data, order=order)


def read_npy(source: Source, session: Session) -> Array:
    version = source.read(8)[6]
    header = source.read(int.from_bytes(source.read(2 if version == 1 else 4), "little"))
    try:
        if version > 2:  # which differs only in allowing UTF-8
            header = header.decode().encode("ascii", "backslashreplace")
        framed = io.BytesIO(len(header).to_bytes(4, "little") + header)
        shape, fortran, dtype = npy.read_array_header_2_0(framed)
    except Exception as error:
        raise DamagedFileError(f"its .npy header is damaged: {error!r}") from error
    return read_array(source, session, shape, dtype, "F" if fortran else "C")


def is_safetensors(head: bytes) -> bool:
    sized = 2 <= int.from_bytes(head[:8], "little") <= _LONGEST_HEADER
    return sized and head[8:10] in (b'{"', b"{}", b"{ ", b"{\n")


def read_safetensors(source: Source, session: Session) -> dict[str, Array]:
    """The library's reader is not used: it needs a path, and torch for bfloat16."""
    header = source.read(int.from_bytes(source.read(8), "little"))
    try:
        fields = json.loads(header)
        fields.pop("__metadata__", None)
        spans = {name: tuple(field["data_offsets"]) for name, field in fields.items()}
        layouts = {name: _layout(name, **field) for name, field in fields.items()}
        names = sorted(spans, key=spans.__getitem__)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"its safetensors header is damaged: {error!r}") from error
    found, position = {}, 0
    for name in names:
        nbytes = layouts[name].nbytes
        if spans[name] != (position, position + nbytes):
            raise DamagedFileError(f"the offsets of {name!r} do not fit its shape or neighbours")
        found[name] = view(read_bytes(source, session, nbytes), layouts[name], 0)
        position += nbytes
    return {name: found[name] for name in fields}


def _layout(name: str, dtype: str, shape: list[int], **_: Any) -> Layout:
    if dtype not in SAFETENSORS_DTYPES:
        raise LoadError(f"{name!r} has the dtype {dtype!r}, which NumPy cannot hold")
    if len(shape) > 64 or any(type(n) is not int for n in shape):
        raise ValueError(f"{name!r} has a shape that no array has")
    layout = Layout.dense(SAFETENSORS_DTYPES[dtype], tuple(shape))
    extent(layout)
    return layout
