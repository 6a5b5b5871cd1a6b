"""cuML. Its arrays load as CuPy's do. Its estimators are GPU code, and can only be stand-ins."""

from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import current_session

_NO_CONVERTER = (
    "cuML runs only on a GPU, and gpupickle has no converter to scikit-learn; "
    "a stub has the fitted arrays"
)


class _Array:
    @staticmethod
    def host_deserialize(header: dict[str, Any], frames: list[Any]) -> Any:
        """Make an array of its frame. The header's nested pickle and strides are not needed."""
        options = header["constructor-kwargs"]
        is_array = isinstance(frames[0], np.ndarray | LazyArray)
        host = np.asarray(frames[0]) if is_array else np.frombuffer(frames[0], "u1")
        dtype, shape = np.dtype(options["dtype"]), tuple(options["shape"])
        if (host.dtype, host.shape) != (dtype, shape):
            host = host.reshape(-1).view(dtype).reshape(shape, order=options.get("order", "C"))
        return current_session().placer.array(host, "cupy")


@BACKENDS.add("resolve", "cuml")
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    if session.runs_code and session.names.can_import("cuml"):
        return NotImplemented
    if qualname.startswith("CumlArray.") or qualname == "CumlArray":
        return _Array.host_deserialize if "." in qualname else _Array
    if session.runs_code:
        session.names.note_missing(f"{module}.{qualname}", _NO_CONVERTER)
    return NotImplemented
