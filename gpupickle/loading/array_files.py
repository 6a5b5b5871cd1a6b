"""Files that are little more than arrays: NumPy's ``.npy``, and safetensors."""

import io
import json
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from gpupickle.arrays.lazy import LazyArray, is_raw, warn_of_raw
from gpupickle.errors import DamagedFileError, LoadError, as_damage
from gpupickle.files.source import Source
from gpupickle.format.strides import Array, Layout, dtype_name, extent, view
from gpupickle.loading.array_reader import ArrayReader
from gpupickle.loading.lazy import LazyBytes
from gpupickle.unpickling.safe_loop import loop_for
from gpupickle.unpickling.session import Session

METADATA = "__metadata__"  # the entry of a safetensors header that is no array
FLOAT4 = "float4_e2m1fn_x2"  # two values a byte. safetensors counts the values, and torch the bytes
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
    "F4": FLOAT4,
}


class Metadata(dict[str, str]):
    """What the headers of one load's safetensors files say about them."""


def read_bytes(source: Source, session: Session, nbytes: Any) -> Array | LazyArray:
    """The next bytes, as a writable array. A lazy load leaves them in the file."""
    if type(nbytes) is not int or nbytes < 0:
        raise DamagedFileError(f"it declares an array of {nbytes!r} bytes")
    if session.is_lazy:
        return session.local(LazyBytes).skip(source, nbytes)
    return session.local(ArrayReader).read(source, nbytes)


def read_array(source: Source, session: Session, shape: Any, dtype: Any, order: Any) -> Any:
    """Read the elements of an array, or for one of objects, a pickle of it."""
    if not isinstance(dtype, np.dtype) or any(type(n) is not int or n < 0 for n in shape):
        raise DamagedFileError(f"no array has shape {shape!r} and dtype {dtype!r}")
    if dtype.hasobject:
        return loop_for(source, session).load()
    data = read_bytes(source, session, math.prod(shape) * dtype.itemsize)
    if not isinstance(data, LazyArray) or not data.nbytes or dtype.shape:
        return np.ndarray(shape, dtype, np.asarray(data), order=order)
    step = -1 if order == "F" else 1
    name, _, strides = Layout.dense(dtype_name(dtype), tuple(shape)[::step])
    extent(layout := Layout(name, tuple(shape), strides[::step]))
    return data.viewed(layout, dtype=dtype)


def read_npy(source: Source, session: Session) -> Any:
    version = source.read(8)[6]
    header = source.read(int.from_bytes(source.read(2 if version == 1 else 4), "little"))
    with as_damage("its .npy header is damaged"):
        if version > 2:  # which differs only in allowing UTF-8
            header = header.decode().encode("ascii", "backslashreplace")
        framed = io.BytesIO(len(header).to_bytes(4, "little") + header)
        shape, fortran, dtype = npy.read_array_header_2_0(framed)
    with as_damage("its .npy header is damaged", ValueError):
        return read_array(source, session, shape, dtype, "F" if fortran else "C")


def read_safetensors(source: Source, session: Session) -> dict[str, Any]:
    """Read a safetensors file. Its own library would need a path, and torch for bfloat16."""
    header = source.read(int.from_bytes(source.read(8), "little"))
    with as_damage("its safetensors header is damaged"):
        fields = json.loads(header)
        notes = dict(fields.pop(METADATA, None) or {})
        session.local(Metadata).update(
            {k: v for k, v in notes.items() if type(k) is type(v) is str}
        )
        spans = {name: tuple(field["data_offsets"]) for name, field in fields.items()}
        layouts = {name: _layout(name, **field) for name, field in fields.items()}
        names = sorted(spans, key=spans.__getitem__)
    mapped = source.map_or_warn() if session.options.mmap else None
    found, position = {}, 0
    for name in names:
        nbytes = layouts[name].nbytes
        if spans[name] != (position, position + nbytes):
            raise DamagedFileError(f"the offsets of {name!r} do not fit its shape or neighbours")
        if mapped is None:
            data = read_bytes(source, session, nbytes)
        else:
            source.need(nbytes)
            data = np.frombuffer(mapped, np.uint8, nbytes, source.position)
            source.seek(source.position + nbytes)
        found[name] = (
            data.viewed(layouts[name])
            if isinstance(data, LazyArray)
            else view(data, layouts[name], 0)
        )
        position += nbytes
    if not session.is_lazy:
        warn_of_raw([name for name in fields if is_raw(layouts[name].dtype)])
    return {name: found[name] for name in fields}


def _layout(name: str, dtype: str, shape: list[int], **_: Any) -> Layout:
    if dtype not in SAFETENSORS_DTYPES:
        raise LoadError(f"{name!r} has the dtype {dtype!r}, which NumPy cannot hold")
    if len(shape) > 64 or any(type(n) is not int for n in shape):
        raise ValueError(f"{name!r} has a shape that no array has")
    if SAFETENSORS_DTYPES[dtype] == FLOAT4:
        shape = [*shape[:-1], shape[-1] // 2]
    layout = Layout.dense(SAFETENSORS_DTYPES[dtype], tuple(shape))
    extent(layout)
    return layout
