"""Find the user's classes and functions that a live model's config refers to.

Keras writes a name that it may not find again, or bytecode without the globals that it needs. Here
each gets a name that stands for the very object, which is then pickled like any other.
"""

import base64
import marshal
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from gpupickle.errors import SaveError
from gpupickle.keras import live
from gpupickle.keras.usercode import function_entry

# The attribute and the config key of each function that a Lambda may have.
_LAMBDA_PARTS = {"function": "function", "_output_shape": "output_shape", "mask": "mask"}
_UNSTORED = {"_inbound_nodes", "_outbound_nodes", "history", "__dict__"}


def extract(config: Any, model: Any) -> tuple[Any, dict[str, Any]]:
    """Return the config as plain data with no bytecode, and the objects that it names."""
    extractor = _Extractor(model)
    return extractor.plain(config), extractor.objects


class _Extractor:
    def __init__(self, model: Any) -> None:
        self.objects: dict[str, Any] = {}
        self.is_third = live.keras_of(type(model)) == 3
        self.candidates: dict[str, list[Any]] = {}
        self.lambdas: list[Any] = []
        for obj in _reachable(model):
            code = obj if _is_function(obj) else type(obj)
            if code.__name__ == "Lambda" and live.is_stock(code):
                self.lambdas.append(obj)
            if not live.is_stock(code) and code not in self.candidates.get(code.__name__, []):
                self.candidates.setdefault(code.__name__, []).append(code)

    def plain(self, value: Any) -> Any:
        if isinstance(value, str):  # tf_keras writes some functions as their bare names
            self.keep(value, lambda code: not self.is_third and _is_function(code))
        if isinstance(value, list | tuple):
            items = [self.plain(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if not isinstance(value, Mapping):
            return value
        kind: Any = value.get("class_name")
        config: Any = value.get("config")
        if kind == "__lambda__":
            return self.function(self.anonymous(config["value"]))
        if kind == "Lambda" and isinstance(config, Mapping) and "function" in config:
            return dict(value) | {"config": self.lambda_layer(config)}
        if isinstance(kind, str) and "config" in value and not live.is_stock_entry(value):
            name = config if kind == "function" else value.get("registered_name") or kind
            self.keep(name, lambda code: _is_function(code) == (kind == "function"))
        return {key: item if key == "name" else self.plain(item) for key, item in value.items()}

    def keep(self, name: str, accepts: Any) -> None:
        """Store the object that Keras will look up under `name`, if it is the user's."""
        found = [x for x in self.candidates.get(name.rpartition(">")[2], []) if accepts(x)]
        if len(found) > 1:
            raise _indistinct(name)
        self.objects.update(dict.fromkeys([name] * len(found), *found[:1]))

    def function(self, function: Any) -> Any:
        """Store a function under a name of its own."""
        known = (name for name, other in self.objects.items() if other is function)
        name = next(known, f"{getattr(function, '__name__', 'function')}#{len(self.objects)}")
        self.objects[name] = function
        return function_entry(name) if self.is_third else name

    def anonymous(self, dumped: Any) -> Any:
        """The lambda that Keras dumped as its code, its defaults and its closure."""
        found = [x for x in self.candidates.get("<lambda>", []) if _is_dump_of(x, *dumped)]
        if not found:
            raise SaveError("its config has a lambda that none of its layers holds; use a def")
        return found[0]

    def lambda_layer(self, config: Mapping[str, Any]) -> dict[str, Any]:
        found = [layer for layer in self.lambdas if layer.name == config["name"]]
        if len({id(layer.function) for layer in found}) != 1:
            raise _indistinct(config["name"])
        functions = {key: getattr(found[0], name, None) for name, key in _LAMBDA_PARTS.items()}
        functions = {key: function for key, function in functions.items() if callable(function)}
        new = {key: item for key, item in config.items() if key not in functions}
        new = self.plain(new) | {key: self.function(x) for key, x in functions.items()}
        for key in () if self.is_third else functions:
            new[f"{key}_type"] = "function"
            new["module" if key == "function" else f"{key}_module"] = None
        return dict(new)


def _is_dump_of(function: Any, code: str, defaults: Any, closure: Any) -> bool:
    """Compare what Keras made of a function just now, in this process, with a live one."""
    held = [*(function.__defaults__ or ()), *(x.cell_contents for x in function.__closure__ or ())]
    is_same_data = [id(x) for x in held] == [id(x) for x in (*(defaults or ()), *(closure or ()))]
    return is_same_data and marshal.loads(base64.b64decode(code)) == function.__code__


def _indistinct(name: str) -> SaveError:
    return SaveError(
        f"Keras describes different parts of it by the one name {name!r}; give each its own"
    )


def _is_function(obj: Any) -> bool:
    return isinstance(obj, FunctionType) or (
        callable(obj) and hasattr(obj, "__name__") and not hasattr(obj, "get_config")
    )


def _reachable(model: Any) -> Iterator[Any]:
    """The functions, and the objects with a config, among the attributes of a model's parts."""
    seen: dict[int, Any] = {}
    queue = deque([model])
    while queue:
        obj = queue.popleft()
        if id(obj) in seen or isinstance(obj, type):
            continue
        seen[id(obj)] = obj
        if isinstance(obj, Mapping):
            queue.extend(obj.values())
        elif isinstance(obj, list | tuple):
            queue.extend(obj)
        elif _is_function(obj):
            yield obj
        elif hasattr(type(obj), "get_config") or live.is_stock(type(obj)):
            yield obj
            attributes = getattr(obj, "__dict__", {})
            queue.extend(value for key, value in attributes.items() if key not in _UNSTORED)
