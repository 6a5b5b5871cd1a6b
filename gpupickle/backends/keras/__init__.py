"""Keras 3 and tf_keras: live models, and the variables that hold their weights."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpupickle import stored
from gpupickle.backends.keras import snapshot
from gpupickle.keras import live, transfer
from gpupickle.keras.names import named_arrays
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.stand_ins import ARGS, is_stand_in, stand_in
from gpupickle.registry import TYPE_RULES, Accessor, Part
from gpupickle.unpickling.session import Session, active_session

_SECOND = ("tf_keras.src.engine", "keras.src.engine")
_MODELS = ("keras.src.models.model.Model", *(f"{engine}.training.Model" for engine in _SECOND))
_LAYERS = ("keras.src.layers.layer.Layer", *(f"{engine}.base_layer.Layer" for engine in _SECOND))
_VARIABLES = (
    "keras.src.backend.common.variables.Variable",
    "keras.src.backend.common.variables.KerasVariable",
    "tensorflow.python.ops.variables.Variable",
)
_NOT_WEIGHTS = (
    "config",
    "objects",
    "states",
    "compile",
    "optimizer",
    "others",
)  # a stored model's other arrays

TYPE_RULES.add("accessor", *_VARIABLES)(Accessor(live.values_of, live.assign))


@TYPE_RULES.add("reduce", *_MODELS)
def reduce_model(model: Any) -> Any:
    """Save a model as its parts, unless its class says how it is to be pickled."""
    methods = ("__reduce__", "__reduce_ex__")
    own = (x for x in type(model).__mro__[:-1] if not live.is_stock(x))
    if any(name in vars(cls) for cls in own for name in methods):
        return NotImplemented
    return stored.keras_model, (snapshot.take(model),)


def revive(parts: dict[str, Any]) -> Any:
    """Make a model of its stored parts, or a stand-in if its library or its code is missing."""
    running = active_session()
    if running and not running.names.can_import(parts["library"]):
        running.names.note_missing(parts["library"])
    elif not any(map(is_stand_in, parts["objects"].values())):
        return snapshot.rebuild(parts, on_cpu=(running or Session()).placer.placement.is_cpu_only)
    return stand_in(stored.__name__, stored.keras_model.__name__)(parts)


@TYPE_RULES.add("parts", *_LAYERS)
def name_layer(layer: Any) -> Iterator[Part]:
    yield from (Part(*pair) for pair in named_arrays(live.describe(layer)).items())
    yield from (Part(key, None, not_a_weight=True) for key in _NOT_WEIGHTS)


@TYPE_RULES.add("fit", *_LAYERS)
def fit_weights(layer: Any, offered: Mapping[str, Any], origin: object) -> dict[str, Any]:
    own = {name.partition(".")[0] for name in named_arrays(live.describe(layer))}
    unwanted = set(_NOT_WEIGHTS) - own
    wanted = {name: x for name, x in offered.items() if name.partition(".")[0] not in unwanted}
    return transfer.fit(layer, wanted, origin)


def name_stored_model(stand_in: Any) -> Iterator[Part]:
    (parts,) = attributes_of(stand_in)[ARGS]
    yield Part("", parts["weights"])
    yield from (Part(key, parts.get(key), not_a_weight=True) for key in _NOT_WEIGHTS)
