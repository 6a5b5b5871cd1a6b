"""joblib, which writes each array after a wrapper in the pickle, or until 0.9 in its own file."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupickle.backends.numpy import array_from, as_subclass
from gpupickle.errors import LoadError
from gpupickle.files.source import Source
from gpupickle.loading.array_files import read_array, read_npy
from gpupickle.loading.detect import open_zfile
from gpupickle.registry import NAME_RULES, Placeholder
from gpupickle.unpickling.session import current_session

_PACKAGES = ("joblib", "sklearn.externals.joblib")
_MODULES = [f"{p}.numpy_pickle{suffix}" for p in _PACKAGES for suffix in ("", "_compat")]


@NAME_RULES.add("use", *(f"{module}.NumpyArrayWrapper" for module in _MODULES))
class _Inline(Placeholder):
    def finish(self, state: dict[str, Any]) -> Any:
        session = current_session()
        source, dtype = session.source, state["dtype"]
        if state.get("numpy_array_alignment_bytes") is not None and not dtype.hasobject:
            source.read(source.read(1)[0])
        return _finish(read_array(source, session, state["shape"], dtype, state["order"]), state)


@NAME_RULES.add("use", *(f"{m}.{z}NDArrayWrapper" for m in _MODULES for z in ("", "Z")))
class _Beside(Placeholder):
    def finish(self, state: dict[str, Any]) -> Any:
        session = current_session()
        with _companion(state["filename"], session.source.folder) as source:
            if "state" not in state:  # read now, since the file is about to be closed
                return _finish(np.asarray(read_npy(source, session)), state)
            shape, dtype, _ = state["state"][-3:]
            data = open_zfile(source, session).read(int(np.prod(shape)) * dtype.itemsize)
            return _finish(array_from((*state["state"], data)), state)


def _finish(array: Any, state: dict[str, Any]) -> Any:
    current_session().findings.add("containers", "joblib", instead_of="pickle")
    if isinstance(array, np.ndarray) and _is_swapped(array.dtype):  # compiled code would refuse it
        array = array.astype(array.dtype.newbyteorder("="))
    return as_subclass(array, state.get("subclass", np.ndarray))


def _is_swapped(dtype: np.dtype[Any]) -> bool:
    """Whether all of a dtype is in the other byte order, which joblib then turns into this one."""
    parts = [field[0] for field in dtype.fields.values()] if dtype.fields else [dtype]
    return all(part.byteorder not in "=|" and not part.isnative for part in parts)


@contextlib.contextmanager
def _companion(name: str, folder: str | None) -> Iterator[Source]:
    if folder is None:
        raise LoadError(
            f"its arrays are in files beside it, such as {name!r}, so it needs a local path"
        )
    path = os.path.realpath(os.path.join(folder, name))
    if os.path.dirname(path) != os.path.realpath(folder) or os.path.basename(name) != name:
        raise LoadError(f"it names the file {name!r}, which is outside its own folder")
    if not os.path.isfile(path):
        raise LoadError(f"it needs the file {name!r}, which joblib wrote beside it")
    with open(path, "rb") as file:
        yield Source(file, path)
