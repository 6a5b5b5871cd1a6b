"""Find the names that other modules have given to objects which cannot be patched in place."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

Alias = tuple[Any, str, Any]  # a module or a class, a name in it, and what that stands for


def state_of_imports() -> tuple[int, int]:
    """What changes when a module is imported, or imported anew. It is quick to find."""
    return len(sys.modules), id(next(reversed(sys.modules.values())))


class Aliases:
    """The globals and class attributes that are one of `objects`, outside some packages.

    Looking through every module is slow, so each is read once, but for the running script.
    """

    def __init__(self, objects: Iterable[Any], outside: tuple[str, ...] = ()) -> None:
        self._objects = {id(obj): obj for obj in objects}
        self._skipped = {"gpupickle", *sys.stdlib_module_names, *outside}
        self._imports = 0, 0
        self._modules: list[Any] = []
        self._found: list[Alias] = []

    def __iter__(self) -> Iterator[Alias]:
        if self._imports != (imports := state_of_imports()):
            known, self._imports = set(map(id, self._modules)), imports
            self._modules = list(sys.modules.values())
            self._found += [a for m in self._modules if id(m) not in known for a in self._search(m)]
        for owner, name, obj in (*self._found, *self._search(sys.modules.get("__main__"))):
            if vars(owner).get(name) is obj:
                yield owner, name, obj

    def _search(self, module: Any) -> Iterator[Alias]:
        if not issubclass(type(module), ModuleType):
            return
        namespace = object.__getattribute__(module, "__dict__").copy()  # a lazy one stays unloaded
        name = str(namespace.get("__name__"))
        if name.partition(".")[0] in self._skipped:
            return
        yield from self._matches(module, namespace)
        for value in namespace.values():
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                yield from self._matches(value, vars(value).copy())

    def _matches(self, owner: Any, namespace: Mapping[str, Any]) -> list[Alias]:
        return [(owner, name, obj) for name, obj in namespace.items() if id(obj) in self._objects]
