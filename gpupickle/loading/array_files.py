"""Read the arrays of other tools' files: .npy, safetensors, HDF5, and raw bytes within others."""

import functools
import io
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib import format as npy
from zlib_ng import zlib_ng  # whose CRC-32 is over ten times as fast as zlib's

from gpupickle.arrays.allocate import SMALL, Arena, parts_to_fill
from gpupickle.arrays.lazy import Box, LazyArray, is_raw, warn_of_raw
from gpupickle.errors import DamagedFileError, LoadError, as_damage
from gpupickle.files.hdf5 import HDF5File
from gpupickle.files.source import Source
from gpupickle.format.framing import Run
from gpupickle.format.strides import Array, Layout, dtype_name, extent, view
from gpupickle.format.workers import MOST_UNSHARED, Stage, Workers, equal_runs
from gpupickle.imports import ours
from gpupickle.loading.lazy import LazyBytes
from gpupickle.unpickling.safe import loop_for
from gpupickle.unpickling.session import Session

T = TypeVar("T")

_LARGEST_ARENA = 64 << 20  # but for one that holds a single, larger array


class ArrayReader(Workers):
    """The memory and the threads of one load, which meets its arrays one at a time."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._taken = 0

    def read(self, source: Source, nbytes: int) -> Array:
        """Read the next bytes of a source."""
        source.need(nbytes)
        host = self._allocate(nbytes, (source.size or 0) - source.position)
        if source.descriptor is None or nbytes < SMALL:
            source.readinto(host)
        else:
            self._fill(host, source, source.position, len)
            source.seek(source.position + nbytes)
        return host

    def read_with_crc(self, source: Source, start: int, nbytes: int) -> tuple[Array, int]:
        """Read some bytes of a source that can seek, and take their CRC-32."""
        host = self._allocate(nbytes, (source.size or 0) - start)
        if nbytes < SMALL:
            source.read_at(start, host.data)
            return host, zlib_ng.crc32(host.data)
        parts = self._fill(host, source, start, lambda part: (zlib_ng.crc32(part), len(part)))
        return host, functools.reduce(lambda crc, part: zlib_ng.crc32_combine(crc, *part), parts, 0)

    def _allocate(self, nbytes: int, left_in_file: int) -> Array:
        try:
            if nbytes < SMALL:
                return np.empty(nbytes, np.uint8)
            if nbytes > self._arena.room:
                # No more arrays may come, and a huge page that is begun takes all of its memory.
                spare = min(left_in_file, self._taken // 2, _LARGEST_ARENA)
                self._arena = Arena(max(nbytes, spare))
            self._taken += nbytes
            return self._arena.take(nbytes)
        except (MemoryError, OverflowError, ValueError) as error:
            raise LoadError(
                f"it declares an array of {nbytes:,} bytes, for which there is no room"
            ) from error

    def _fill(
        self, host: Array, source: Source, start: int, measure: Callable[[memoryview], T]
    ) -> list[T]:
        """Fill an array from `start` on, and `measure` each part while it is in the cache."""

        def read_run(run: Run, _: Stage | None = None) -> list[T]:
            parts = parts_to_fill(host, run.start, run.nbytes)
            return list(map(measure, source.read_parts(start + run.start, parts)))

        if host.nbytes <= MOST_UNSHARED:
            return read_run(Run(0, host.nbytes, []))
        runs = equal_runs(host.nbytes)
        return self.map_runs(read_run, runs, threaded=source.descriptor is not None, staged=False)


# Files that are little more than arrays: NumPy's ``.npy``, and safetensors.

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
        return session.placer.cast(np.ndarray(shape, dtype, np.asarray(data), order=order))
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
            else session.placer.cast(view(data, layouts[name], 0))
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


# HDF5 files of named arrays, and Keras's files, which only `gpupickle.keras` makes a model of.

NAME_ATTRIBUTE = "name"  # of a dataset whose array's name HDF5 would not take
_DAMAGED = "its HDF5 structure is truncated or damaged"


class NamedArrays(NamedTuple):
    """All that a lazy load gives of a Keras file: its weights, which have their names."""

    arrays: dict[str, Array]


def read_keras(source: Source, session: Session) -> NamedArrays:
    if not session.is_lazy:
        raise LoadError(
            "it is a Keras model file: open it with gpupickle.keras.load_model, "
            "or get its arrays with gpupickle.weights"
        )
    source = source.spooled()
    arrays = ours("keras.files.read_weights")(source, limits=session.budget)
    source.seek(source.size or 0)
    return NamedArrays(arrays)


def read_hdf5(source: Source, session: Session) -> Any:
    source = source.spooled()
    start = source.position
    with as_damage(_DAMAGED):
        file = HDF5File(source, session.budget)
        found = None if file.is_keras else _arrays(file, session)
    if found is None:
        session.found("containers", "Keras HDF5", instead_of="HDF5")
        source.seek(start)
        return read_keras(source, session)
    source.seek(source.size or 0)
    return found


def _values_in(file: HDF5File, path: str, box: Box) -> Any:
    with as_damage(f"its dataset {path!r} is damaged"):
        return file.dataset(path)[box]


def _arrays(file: HDF5File, session: Session) -> dict[str, Array | LazyArray]:
    datasets: list[Any] = []
    # This follows hard links only, and so never leaves the file.
    file.root.visititems(
        lambda _, node: datasets.append(node) if type(node) is file.h5py.Dataset else None
    )
    for dataset in datasets:
        file.admit(dataset)
    found = {}
    while datasets:  # each is let go, with its cache, once it has been read
        dataset = datasets.pop()
        found[str(dataset.attrs.get(NAME_ATTRIBUTE, dataset.name[1:]))] = _array(
            file, dataset, session
        )
    return dict(reversed(found.items()))


def _array(file: HDF5File, dataset: Any, session: Session) -> Array | LazyArray:
    """A dataset's values. A lazy load leaves them in the file, if each has a fixed size."""
    dtype = dataset.dtype
    if not session.is_lazy or not dataset.nbytes or dtype.hasobject or dtype.shape:
        return session.placer.cast(np.asarray(dataset[()]))
    values_in = functools.partial(_values_in, file, dataset.name)
    array = LazyArray.computed(dataset.shape, dtype, values_in)
    session.local(LazyBytes).decoded.append(array)
    return array
