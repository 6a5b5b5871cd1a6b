"""Make models travel between the processes of a Dask cluster, whichever of them have a GPU."""

import contextvars
import functools
import importlib
from typing import Any

from gpupickle.errors import require
from gpupickle.interop.transport import pack, require_tested
from gpupickle.patching import wrap_for_good

__all__ = ["setup"]

distributed = require("distributed", "gpupickle.dask", "dask[distributed]")
_TESTED = "2025.4", "2026.11"
_WITHIN = contextvars.ContextVar("serializing", default=False)  # the parts of a whole already seen


def setup(client: Any) -> Any:
    """Set up this process and every worker of `client`'s cluster, those that join later too.

    Results, scattered data and the arguments of tasks then arrive by the placement rules, with
    their ties. With an asynchronous client, await the result. A version of Dask that gpupickle
    has not been tested with is refused.
    """
    require_tested(distributed, *_TESTED)
    _install()
    return client.register_plugin(_Plugin(), name="gpupickle")


class _Plugin(distributed.WorkerPlugin):  # type: ignore[name-defined,misc]
    def setup(self, worker: Any) -> None:
        _install()


@functools.cache
def _install() -> None:
    """Patch Dask to serialize each object whole.

    Its public hook, a serialization family, would not do: Dask gives one the items of a container
    one by one, which loses their ties, and spilling and transfers never ask a new one.
    """
    from gpupickle.interop.dask_graphs import is_graph, pack_graph

    module: Any = importlib.import_module("distributed.protocol.serialize")

    def serialize_whole(serialize: Any, obj: Any, *args: Any, **options: Any) -> Any:
        if _WITHIN.get():
            return serialize(obj, *args, **options)
        whole = obj.data if isinstance(obj, module.Serialize) else obj
        packed = pack_graph(whole) if is_graph(whole) else pack(whole, ("dask", "distributed"))
        token = _WITHIN.set(True)
        try:
            return serialize(obj if packed is None else packed, *args, **options)
        finally:
            _WITHIN.reset(token)

    wrap_for_good(module, "serialize", serialize_whole)
