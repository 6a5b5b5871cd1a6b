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

import contextlib
import copy
import itertools
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from gpupickle.backends.keras import references
from gpupickle.errors import LoadError, require
from gpupickle.keras import live
from gpupickle.keras.names import named_arrays


def take(model: Any) -> dict[str, Any]:
    package = live.package_of(type(model))
    library = require(package, "saving a Keras model")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*includes a `lambda`")  # which is stored by other means
        config = library.utils.serialize_keras_object(model)
        others = _other_optimizers(model)
        configs = {name: library.utils.serialize_keras_object(x) for name, x in others.items()}
    (config, configs), objects = references.extract((config, configs), model)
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


def rebuild(parts: Mapping[str, Any], on_cpu: bool = False) -> Any:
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
