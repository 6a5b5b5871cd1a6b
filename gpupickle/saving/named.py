"""Which modules a graph names, so that the file can record their versions."""

import dis
import pickle
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from gpupickle.environment.versions import Versions
from gpupickle.objects.stand_ins import is_stand_in
from gpupickle.saving.builder import Graph


def versions_of(graph: Graph) -> Versions:
    """The versions to record. What was read from another file keeps those of that file."""
    named = {id(obj): obj for obj in (*graph.classes, *graph.named) if not is_stand_in(obj)}
    versions = Versions.of({"numpy"}.union(*map(_modules_of, named.values())))
    if graph.inherited and graph.inherited.writer.get("gpupickle"):
        writer = {**graph.inherited.writer, "gpupickle": versions.writer["gpupickle"]}
        return Versions(writer, graph.inherited.distributions)
    return versions


def _modules_of(obj: Any) -> Iterator[str]:
    if isinstance(obj, type):
        yield from (str(base.__module__) for base in obj.__mro__)
    elif isinstance(obj, ModuleType):
        yield obj.__name__
    elif isinstance(obj, CodeType):
        steps = dis.get_instructions(obj)
        yield from (step.argval for step in steps if step.opname == "IMPORT_NAME")
    elif isinstance(module := getattr(obj, "__module__", None), str):
        yield module
    elif type(obj).__name__ == "ufunc":  # which does not say where it is from
        yield pickle.whichmodule(obj, obj.__name__)  # type: ignore[attr-defined]
