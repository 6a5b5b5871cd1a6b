"""cuML. Its arrays load as CuPy's do. Its estimators are GPU code, and can only be stand-ins."""

from typing import Any

import numpy as np

from gpupickle.registry import RESOLVERS
from gpupickle.unpickling.session import current_session

_NO_CONVERTER = (
    "cuML runs only on a GPU, and gpupickle has no converter to scikit-learn; "
    "a stand-in has the fitted arrays"
)


class _Array:
    @staticmethod
    def host_deserialize(header: dict[str, Any], frames: list[Any]) -> Any:
        """The header also has a nested pickle and stale strides, and neither is needed."""
        options = header["constructor-kwargs"]
        host = frames[0] if isinstance(frames[0], np.ndarray) else np.frombuffer(frames[0], "u1")
        dtype, shape = np.dtype(options["dtype"]), tuple(options["shape"])
        if (host.dtype, host.shape) != (dtype, shape):
            host = host.reshape(-1).view(dtype).reshape(shape, order=options.get("order", "C"))
        return current_session().array(host, "cupy")


@RESOLVERS.add("cuml")
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    if session.runs_code and session.has("cuml"):
        return NotImplemented
    if qualname.startswith("CumlArray.") or qualname == "CumlArray":
        return _Array.host_deserialize if "." in qualname else _Array
    if not (session.policy.inert or session.policy.safe):
        session.lack_code(module, qualname, _NO_CONVERTER)
    return NotImplemented
