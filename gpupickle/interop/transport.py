"""Send an object through someone else's pickler as one file of ours, for Dask and Ray."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

from gpupickle.errors import SaveError
from gpupickle.imports import imported, package_of
from gpupickle.mixin import PortableNet
from gpupickle.objects.attributes import ATOMS
from gpupickle.registry import DEVICE_LIBRARIES, TYPE_RULES, rule_for
from gpupickle.saving import write_graph
from gpupickle.saving.pickler import Graph, Hooks, pickle_graph, preview_graph
from gpupickle.stored import open_parcel


class PackedObject:
    """Unpickles as the object, placed by whoever receives it."""

    def __init__(self, data: Any, outside: list[Any]) -> None:
        self.data = data
        self.outside = outside

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        data = pickle.PickleBuffer(self.data) if protocol >= 5 else bytes(self.data)
        return open_parcel, (data, self.outside)


def pack(obj: Any, engines: tuple[str, ...]) -> PackedObject | None:
    """Pack an object if an engine's own pickling would tie it to a device, or untie its arrays.

    Code, and the objects of the `engines`, are left to their pickler.
    """
    outside: dict[int, tuple[int, Any]] = {}

    def persistent_id(part: Any) -> int | None:
        if isinstance(part, type | FunctionType):
            module = part.__module__
            theirs = module == "__main__" or imported(module, part.__qualname__) is not part
        else:
            theirs = package_of(type(part)) in engines
        return outside.setdefault(id(part), (len(outside), part))[0] if theirs else None

    if type(obj) in ATOMS or not (TYPE_RULES.user or any(map(sys.modules.get, DEVICE_LIBRARIES))):
        return None
    try:
        if not _needs_us(preview_graph(obj, persistent_id)):
            return None
        outside.clear()
        graph = pickle_graph(obj, Hooks(persistent_id=persistent_id, by_value=False))
    except SaveError:  # the engine may know a way, and otherwise says so in its own words
        return None
    write_graph(graph, buffer := io.BytesIO())
    return PackedObject(buffer.getvalue(), [part for _, part in outside.values()])


def _needs_us(graph: Graph) -> bool:
    return bool(graph.libraries - {"numpy"}) or any(
        issubclass(cls, PortableNet) or rule_for(cls).is_users for cls in graph.classes
    )
