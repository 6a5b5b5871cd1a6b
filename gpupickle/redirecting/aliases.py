"""Find the names that other modules have given to objects which cannot be patched in place."""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from gpupickle.patching import original_of, own_attribute

Alias = tuple[Any, str, Any]  # a module, a class or a function, a name in it, and its value


def state_of_imports() -> tuple[int, int]:
    """What changes when a module is imported, or imported anew. It is quick to find."""
    return len(sys.modules), id(next(reversed(sys.modules.values())))


class Aliases:
    """The globals, class attributes and default arguments that are one of `objects`.

    Looking through every module is slow, so each is read once, but for the running script. The
    packages named in `outside` are left out.
    """

    def __init__(self, objects: Iterable[Any], outside: tuple[str, ...] = ()) -> None:
        self._objects = {id(obj): obj for obj in objects}
        self._skipped = {"gpupickle", *sys.stdlib_module_names, *outside}
        self._imports = 0, 0
        self._modules: list[Any] = []
        self._found: list[Alias] = []

    def replaced(self, stand_in: Callable[[Any], Any]) -> list[Alias]:
        """Each place that holds one of the objects, with the value that `stand_in` makes of it."""
        if self._imports != (imports := state_of_imports()):
            known, self._imports = set(map(id, self._modules)), imports
            self._modules = list(sys.modules.values())
            self._found += [a for m in self._modules if id(m) not in known for a in self._search(m)]

        def replace(value: Any) -> Any:
            if id(value) in self._objects:
                return stand_in(value)
            if type(value) is tuple:
                return tuple(stand_in(v) if id(v) in self._objects else v for v in value)
            return dict(zip(value, replace(tuple(value.values())), strict=True))

        found = (*self._found, *self._search(sys.modules.get("__main__")))
        return [
            (o, name, replace(value)) for o, name, value in found if own_attribute(o, name) is value
        ]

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

    def _matches(self, owner: Any, namespace: dict[str, Any]) -> Iterator[Alias]:
        for name, value in namespace.items():
            if id(value) in self._objects:
                yield owner, name, value
            elif type(value := original_of(value)) in (FunctionType, staticmethod, classmethod):
                yield from self._in_defaults(getattr(value, "__func__", value))

    def _in_defaults(self, function: Any) -> Iterator[Alias]:
        if type(function) is not FunctionType:
            return
        defaults, keywords = function.__defaults__, function.__kwdefaults__
        if defaults and not self._objects.keys().isdisjoint(map(id, defaults)):
            yield function, "__defaults__", defaults
        if keywords and not self._objects.keys().isdisjoint(map(id, keywords.values())):
            yield function, "__kwdefaults__", keywords
        if (inner := getattr(function, "__wrapped__", function)) is not function:
            yield from self._in_defaults(inner)
