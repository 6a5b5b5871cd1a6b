"""Send an object through someone else's pickler as one file of ours, for Dask and Ray."""

import io
import os
import pickle
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gpupickle.errors import MissingExtraError, SaveError
from gpupickle.files.source import Source
from gpupickle.imports import frozen, imported, package_of
from gpupickle.loading.api import load_source
from gpupickle.mixin.net import PortableNet
from gpupickle.objects.attributes import ATOMS
from gpupickle.registry import DEVICE_LIBRARIES, TYPE_RULES, rule_for
from gpupickle.saving.builder import Hooks
from gpupickle.saving.pickler import pickle_graph, preview_graph
from gpupickle.saving.writing import write_graph
from gpupickle.unpickling.options import LoadOptions


class PackedObject:
    """Unpickles as the object, placed by whoever receives it."""

    def __init__(self, data: Any, outside: list[Any]) -> None:
        self.data = data
        self.outside = outside

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        data = pickle.PickleBuffer(self.data) if protocol >= 5 else bytes(self.data)
        return open_parcel, (data, self.outside)


@frozen
def open_parcel(data: Any, outside: list[Any]) -> Any:
    """Load what a `PackedObject` holds."""
    return load_source(Source.of(data), LoadOptions(persistent_load=outside.__getitem__))


def pack(obj: Any, engines: tuple[str, ...]) -> PackedObject | None:
    """Pack an object if an engine's own pickling would tie it to a device, or untie its arrays.

    Code, and the objects of the `engines`, are left to their pickler.
    """
    outside: dict[int, tuple[int, Any]] = {}

    def is_theirs(part: Any) -> bool:
        if isinstance(part, type | FunctionType):
            module = part.__module__
            return module == "__main__" or imported(module, part.__qualname__) is not part
        return package_of(type(part)) in engines

    def persistent_id(part: Any) -> int | None:
        return outside.setdefault(id(part), (len(outside), part))[0] if is_theirs(part) else None

    try:
        if not needs_packing(obj, is_theirs):
            return None
        graph = pickle_graph(obj, Hooks(persistent_id=persistent_id, by_value=False))
    except SaveError:  # the engine may know a way, and otherwise says so in its own words
        return None
    write_graph(graph, buffer := io.BytesIO())
    return PackedObject(buffer.getvalue(), [part for _, part in outside.values()])


def needs_packing(obj: Any, is_theirs: Callable[[Any], bool]) -> bool:
    """Whether an object holds tensors, device arrays or registered types that are not theirs."""
    if type(obj) in ATOMS or not (TYPE_RULES.user or any(map(sys.modules.get, DEVICE_LIBRARIES))):
        return False
    graph = preview_graph(obj, lambda part: 0 if is_theirs(part) else None)
    return bool(graph.libraries - {"numpy"}) or any(
        issubclass(cls, PortableNet) or rule_for(cls).is_users for cls in graph.classes
    )


def require_tested(package: Any, oldest: str, newest: str) -> None:
    """Refuse a version of an engine outside the series whose internals the tests have met."""
    name, version = package.__name__, package.__version__
    found, first, last = (
        [int(number) for number in re.findall(r"\d+", text)[:2]]
        for text in (version, oldest, newest)
    )
    if found < first or (found > last and not os.environ.get("GPUPICKLE_UNTESTED")):
        way_round = ", or set GPUPICKLE_UNTESTED=1 to try this one" if found > last else ""
        raise MissingExtraError(
            f"gpupickle has been tested with {name} {oldest} to {newest}, and not with {version}: "
            f"pip install '{name}=={newest}.*'{way_round}"
        )
