"""Take a live model apart into plain data and the user's own code, and put it together again.

The parts are what files hold, so their keys and meanings are fixed:

=========  ======================================================================================
library    "keras" or "tf_keras"
config     that library's own description of the model, with names in place of all code
objects    the user's classes and functions, by those names
weights    by the names that `weights` gives
states     of stateful RNNs and of random generators, in the order of the layers
compile    the settings, or None
optimizer  None, or "for", the weights that it was built for, and "variables", its state
others     by attribute: the "config" of more optimizers, and the "states" of each. May be absent
=========  ======================================================================================
"""

import base64
import contextlib
import copy
import itertools
import marshal
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gpupickle.errors import LoadError, SaveError, require
from gpupickle.imports import frozen
from gpupickle.keras import live
from gpupickle.keras.stock import named_arrays
from gpupickle.keras.usercode import function_entry
from gpupickle.objects.stubs import is_stub, make_stub
from gpupickle.objects.walk import Step, walk
from gpupickle.unpickling.session import Session, active_session


def take(model: Any) -> dict[str, Any]:
    package = live.package_of(type(model))
    library = require(package, "saving a Keras model")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*includes a `lambda`")  # which is stored by other means
        config = library.utils.serialize_keras_object(model)
        others = _other_optimizers(model)
        configs = {name: library.utils.serialize_keras_object(x) for name, x in others.items()}
    (config, configs), objects = _extract((config, configs), model)
    variables = named_arrays(live.describe(model))
    return {
        "library": package,
        "compile": config.pop("compile_config", None) or None,
        "config": config,
        "objects": objects,
        "weights": {name: live.values_of(variable) for name, variable in variables.items()},
        "states": [live.values_of(variable) for variable in _states(model)],
        "optimizer": _take_optimizer(getattr(model, "optimizer", None), model, variables),
        "others": {
            name: {
                "config": configs[name],
                "states": [_take_optimizer(x, model, variables) for x in _flat(held)],
            }
            for name, held in others.items()
        },
    }


@frozen
def keras_model(parts: dict[str, Any]) -> Any:
    """Make a model of its stored parts, or a stub if its library or its code is missing."""
    running = active_session()
    if running and not running.names.can_import(parts["library"]):
        running.names.note_missing(parts["library"])
    elif not any(map(is_stub, parts["objects"].values())):
        return _rebuild(parts, on_cpu=(running or Session()).placer.placement.is_cpu_only)
    return make_stub("gpupickle.stored", "keras_model")(parts)


def _rebuild(parts: Mapping[str, Any], on_cpu: bool) -> Any:
    library = require(parts["library"], "loading a Keras model")
    objects = dict(parts["objects"])
    with library.utils.custom_object_scope(objects), _device(library, on_cpu):
        model = library.utils.deserialize_keras_object(copy.deepcopy(parts["config"]), objects)
        variables = named_arrays(live.describe(model))
        stored = parts["weights"]
        if variables.keys() != stored.keys():  # the layers that a subclass makes are numbered anew
            _check(f"weights of {model.name!r}", list(variables.values()), list(stored.values()))
            variables = dict(zip(stored, variables.values(), strict=True))
        _assign(f"weights of {model.name!r}", [variables[x] for x in stored], [*stored.values()])
        _assign(f"states of {model.name!r}", _states(model), parts["states"])
        if parts["compile"]:
            _compile(model, library, copy.deepcopy(parts["compile"]))
        if parts["optimizer"] and getattr(model, "optimizer", None) is not None:
            _restore_optimizer(model.optimizer, parts["optimizer"], variables)
        for name, other in parts.get("others", {}).items():
            if name not in _other_optimizers(model):  # it came by way of the model's own `compile`
                config = copy.deepcopy(other["config"])
                setattr(model, name, library.utils.deserialize_keras_object(config, objects))
            for optimizer, state in zip(_flat(getattr(model, name)), other["states"], strict=True):
                if state:
                    _restore_optimizer(optimizer, state, variables)
    return model


def _device(library: ModuleType, on_cpu: bool) -> Any:
    if not on_cpu:
        return contextlib.nullcontext()
    owner = library if hasattr(library, "device") else require("tensorflow", "tf_keras")
    return owner.device("cpu:0")


def _states(model: Any) -> list[Any]:
    found = []
    for layer in model._flatten_layers():
        attributes = vars(layer)
        if getattr(layer, "stateful", False) and hasattr(layer, "cell"):
            found += _flat(layer.states)
        if "seed_generator" in attributes:
            found.append(getattr(attributes["seed_generator"], "state", None))
    return [variable for variable in found if hasattr(variable, "assign")]


def _flat(value: Any) -> list[Any]:
    value = list(value.values()) if isinstance(value, Mapping) else value
    is_nested = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in _flat(item)] if is_nested else [value]


def _compile(model: Any, library: ModuleType, settings: dict[str, Any]) -> None:
    is_stock = all(
        getattr(type(model), name) is getattr(library.Model, name)
        for name in ("compile", "compile_from_config")
    )
    if is_stock:  # `compile_from_config` would build the optimizer for the weights that train now
        model.compile(**library.utils.deserialize_keras_object(settings))
    else:
        model.compile_from_config(settings)


def _other_optimizers(model: Any) -> dict[str, Any]:
    """The attributes that hold optimizers beside the compiled one, as a GAN's do."""
    compiled = getattr(model, "optimizer", None)
    return {
        name: value
        for name, value in vars(model).items()
        if value is not compiled
        and (held := _flat(value))
        and all(hasattr(type(x), "apply_gradients") for x in held)
    }


def _take_optimizer(optimizer: Any, model: Any, variables: dict[str, Any]) -> dict[str, Any] | None:
    trained = _trained_by(optimizer, model)
    if not trained:
        return None
    names = {id(variable): name for name, variable in variables.items()}
    return {
        "for": [names[id(variable)] for variable in trained],
        "variables": [live.values_of(variable) for variable in _variables_of(optimizer)],
    }


def _trained_by(optimizer: Any, model: Any) -> list[Any]:
    """The weights that an optimizer was built for. Some may have been frozen since."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if live.keras_of(type(model)) == 3:
        return list(optimizer._trainable_variables) if getattr(optimizer, "built", False) else []
    if places := getattr(optimizer, "_index_dict", None):
        known = (x for x in model.weights if optimizer._var_key(x) in places)
        return sorted(known, key=lambda variable: places[optimizer._var_key(variable)])
    is_started = hasattr(optimizer, "_create_all_weights") and optimizer.weights
    if not is_started:
        return []
    # A legacy optimizer knows its weights only by their slots.
    order, trained = [id(x) for x in optimizer.weights], {}
    for variable, slot in itertools.product(model.weights, optimizer.get_slot_names()[:1]):
        with contextlib.suppress(KeyError):
            trained[order.index(id(optimizer.get_slot(variable, slot)))] = variable
    return [trained[n] for n in sorted(trained)] or list(model.trainable_weights)


def _variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def _restore_optimizer(optimizer: Any, state: Mapping[str, Any], variables: dict[str, Any]) -> None:
    trained = [variables[name] for name in state["for"]]
    if hasattr(optimizer, "_create_all_weights"):
        optimizer._create_all_weights(trained)
    elif not getattr(optimizer, "built", False):
        optimizer.build(trained)
    _assign("optimizer's variables", _variables_of(optimizer), state["variables"])


def _assign(what: str, variables: list[Any], arrays: list[Any]) -> None:
    _check(what, variables, arrays)
    for variable, array in zip(variables, arrays, strict=True):
        live.assign(variable, array)


def _check(what: str, variables: list[Any], arrays: list[Any]) -> None:
    built, stored = [tuple(x.shape) for x in variables], [np.shape(x) for x in arrays]
    if built != stored:
        raise LoadError(
            f"the {what} had the shapes {stored!s:.300}, and are rebuilt as {built!s:.300}. "
            "A custom layer or model must make all of them from its get_config and its build"
        )


# The user's classes and functions that a config refers to. Keras writes a name that it may not find
# again, or bytecode without the globals that it needs. Here each gets a name that stands for the
# very object, which is then pickled like any other.

# The attribute and the config key of each function that a Lambda may have.
_LAMBDA_PARTS = {"function": "function", "_output_shape": "output_shape", "mask": "mask"}
_UNSTORED = {"_inbound_nodes", "_outbound_nodes", "history", "__dict__"}


def _extract(config: Any, model: Any) -> tuple[Any, dict[str, Any]]:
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

    def is_container(obj: Any) -> bool:
        return isinstance(obj, Mapping | list | tuple)

    def is_sought(obj: Any) -> bool:
        if is_container(obj) or isinstance(obj, type):
            return False
        return _is_function(obj) or hasattr(type(obj), "get_config") or live.is_stock(type(obj))

    def children(step: Step) -> Iterable[tuple[Any, Any]]:
        obj = step.value
        if is_container(obj):
            return obj.items() if isinstance(obj, Mapping) else enumerate(obj)
        if _is_function(obj) or not is_sought(obj):
            return ()
        return [item for item in getattr(obj, "__dict__", {}).items() if item[0] not in _UNSTORED]

    return filter(is_sought, [step.value for step in walk(model, children)])
