"""Theano's `CudaNdarray` and pygpu's `GpuArray`. They always load as NumPy's arrays.

Theano itself moves those to its GPU, if it has one, when it runs a function.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.library import Library
from gpupickle.arrays.record import Record
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.loading import detect
from gpupickle.loading.array_files import read_npy
from gpupickle.loading.members import Members
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.walk import parts_of
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Accessor, Part
from gpupickle.unpickling.safe import loop_for
from gpupickle.unpickling.session import Session, current_session

GPU_PACKAGES = ("theano.sandbox.cuda", "theano.sandbox.gpuarray", "theano.gpuarray")
DEVICE = "cuda:0"  # Theano's pickles do not say which


class Theano(Library):
    package = "theano"
    numpy_on_cpu = True


BACKENDS.add("library", "theano")(Theano())


@NAME_RULES.add(
    "use",
    "theano.sandbox.cuda.type.CudaNdarray_unpickler",
    *(f"{package}.type.GpuArray_unpickler" for package in GPU_PACKAGES[1:]),
)
def rebuild_array(host: Any, context: str | None = None) -> Any:
    return current_session().placer.array(host, "theano", DEVICE)


@TYPE_RULES.add("reduce", "pygpu.gpuarray.GpuArray")
def record_of(array: Any) -> Record:
    return Record.of(np.asarray(array), "theano", DEVICE, array)


def _assign(array: Any, values: Array) -> None:
    array.write(np.asarray(values, array.dtype, "C" if array.flags.c_contiguous else "F"))


TYPE_RULES.add("accessor", "pygpu.gpuarray.GpuArray")(Accessor(np.array, _assign))


@TYPE_RULES.add(
    "parts",
    "theano.compile.sharedvalue.SharedVariable",
    "theano.tensor.sharedvar.TensorSharedVariable",  # a stub has no bases, so each is listed
    "theano.tensor.sharedvar.ScalarSharedVariable",
    "theano.sandbox.cuda.var.CudaNdarraySharedVariable",
    *(f"{package}.type.GpuArraySharedVariable" for package in GPU_PACKAGES[1:]),
)
def name_shared(variable: Any) -> Iterator[Part]:
    """A shared variable goes by the name of its place, as if it were its value."""
    container = attributes_of(variable).get("container")
    yield from (
        part._replace(name="") for part in parts_of(attributes_of(container).get("storage"))
    )
    yield from (part._replace(not_a_weight=True) for part in parts_of(variable))


# Read the zip files of ``theano.misc.pkl_utils.dump``, and the tar files of Blocks.

_THEANO_KINDS = ("cuda_ndarray", "gpuarray")


def _with_arrays(pickled: Source, session: Session, fetch: Callable[[str], Any]) -> Any:
    """Run a pickle whose persistent ids are strings, each of which stands for one array."""
    fetched: dict[str, Any] = {}

    def persistent_load(pid: str | bytes) -> Any:
        key = pid.decode() if isinstance(pid, bytes) else pid
        if key not in fetched:
            fetched[key] = fetch(key)
        return fetched[key]

    return loop_for(pickled, session, persistent_load).load()


def _placed(kind: str, host: Any, session: Session) -> Any:
    return session.placer.array(host, "theano") if kind in _THEANO_KINDS else host


def read_theano(archive: Members, session: Session) -> Any:
    def fetch(pid: str) -> Any:
        kind, _, name = pid.partition(".")
        member = archive.open(name)
        if kind == "gpuarray":
            detect.read(member, session)  # the name of its context
        return _placed(kind, read_npy(member, session), session)

    return _with_arrays(archive.open("pkl"), session, fetch)


def read_blocks(archive: Members, session: Session) -> Any:
    has_parameters = "_parameters" in archive.names
    parameters = detect.read(archive.open("_parameters"), session)[0] if has_parameters else {}

    def fetch(pid: str) -> Any:
        kind, *_, name = pid[2:].split(".", 2) if pid[1] == "1" else pid[1:].split(".", 1)
        return _placed(kind, parameters[name], session)

    return _with_arrays(archive.open("_pkl"), session, fetch)
