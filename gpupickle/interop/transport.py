"""Send an object through someone else's pickler as one file of ours, for Dask and Ray."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

from gpupickle.errors import SaveError
from gpupickle.files.source import Source
from gpupickle.imports import imported
from gpupickle.loading import load_source
from gpupickle.mixin import PortableNet
from gpupickle.objects.walk import ATOMS
from gpupickle.registry import REDUCERS
from gpupickle.saving import write_graph
from gpupickle.saving.pickler import Graph, Hooks, pickle_graph
from gpupickle.unpickling.options import Policy

_LIBRARIES = ("torch", "cupy", "jax", "pygpu")


class Parcel:
    """Unpickles as the object, placed by whoever receives it. `open` does the same."""

    def __init__(self, data: Any, outside: list[Any]) -> None:
        self.data = data
        self.outside = outside

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        data = pickle.PickleBuffer(self.data) if protocol >= 5 else bytes(self.data)
        return open_parcel, (data, self.outside)


def open_parcel(data: Any, outside: list[Any]) -> Any:
    """Arrays are copied out of `data`, which may be read-only shared memory."""
    return load_source(Source.of(data), Policy(persistent_load=outside.__getitem__))


class Packer:
    """Looks at one object. Code, and the objects of the `engines`, are left to their pickler."""

    def __init__(self, obj: Any, engines: tuple[str, ...]) -> None:
        self._engines = engines
        self._outside: dict[int, tuple[int, Any]] = {}
        self._graph = Graph()
        if type(obj) not in ATOMS and (REDUCERS.user or any(map(sys.modules.get, _LIBRARIES))):
            try:
                self._graph = pickle_graph(obj, Hooks(None, self._persistent_id, by_value=False))
            except SaveError:  # the engine may know a way, and otherwise says so in its own words
                return

    @property
    def is_needed(self) -> bool:
        """Whether an engine's own pickling would tie the object to a device, or untie it."""
        graph = self._graph
        return bool(graph.libraries - {"numpy"}) or any(
            issubclass(cls, PortableNet) or REDUCERS.users_for(cls) for cls in graph.classes
        )

    def pack(self) -> Parcel:
        buffer = io.BytesIO()
        write_graph(self._graph, buffer)
        return Parcel(buffer.getvalue(), [obj for _, obj in self._outside.values()])

    def _persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, type | FunctionType):
            module = obj.__module__
            theirs = module == "__main__" or imported(module, obj.__qualname__) is not obj
        else:
            theirs = str(type(obj).__module__).partition(".")[0] in self._engines
        return self._outside.setdefault(id(obj), (len(self._outside), obj))[0] if theirs else None
