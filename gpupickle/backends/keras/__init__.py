"""Keras 3 and tf_keras: live models, and the variables that hold their weights."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpupickle import stored
from gpupickle.backends.keras import snapshot
from gpupickle.keras import live, transfer
from gpupickle.keras.names import named_arrays
from gpupickle.objects.find_arrays import attributes_of
from gpupickle.objects.stand_ins import ARGS, is_stand_in, stand_in
from gpupickle.registry import ACCESSORS, FITTERS, NAMERS, REDUCERS, Accessor, Part
from gpupickle.unpickling.session import active_session

_SECOND = ("tf_keras.src.engine", "keras.src.engine")
_MODELS = ("keras.src.models.model.Model", *(f"{engine}.training.Model" for engine in _SECOND))
_LAYERS = ("keras.src.layers.layer.Layer", *(f"{engine}.base_layer.Layer" for engine in _SECOND))
_VARIABLES = (
    "keras.src.backend.common.variables.Variable",
    "keras.src.backend.common.variables.KerasVariable",
    "tensorflow.python.ops.variables.Variable",
)
_ASIDES = ("config", "objects", "states", "compile", "optimizer")  # a stored model's other arrays

ACCESSORS.add(*_VARIABLES)(Accessor(live.values_of, live.assign))


@REDUCERS.add(*_MODELS)
def reduce_model(model: Any) -> Any:
    """A subclass that says how it is to be pickled is left to do so."""
    methods = ("__reduce__", "__reduce_ex__")
    own = (x for x in type(model).__mro__[:-1] if not live.is_stock(x))
    if any(name in vars(cls) for cls in own for name in methods):
        return NotImplemented
    return stored.keras_model, (snapshot.take(model),)


def revive(parts: dict[str, Any]) -> Any:
    session = active_session()
    if session is None:
        return snapshot.rebuild(parts)
    if not session.has(parts["library"]):
        session.lacking.setdefault(parts["library"], "")
    elif not any(map(is_stand_in, parts["objects"].values())):
        return snapshot.rebuild(parts, on_cpu=str(session.policy.device) == "cpu")
    return stand_in(stored.__name__, stored.keras_model.__name__)(parts)


@NAMERS.add(*_LAYERS)
def name_layer(layer: Any) -> Iterator[Part]:
    yield from (Part(*pair) for pair in named_arrays(live.describe(layer)).items())
    yield from (Part(key, None, aside=True) for key in _ASIDES)


@FITTERS.add(*_LAYERS)
def fit_weights(layer: Any, offered: Mapping[str, Any], origin: object) -> dict[str, Any]:
    own = {name.partition(".")[0] for name in named_arrays(live.describe(layer))}
    unwanted = set(_ASIDES) - own
    wanted = {name: x for name, x in offered.items() if name.partition(".")[0] not in unwanted}
    return transfer.fit(layer, wanted, origin)


def name_stored_model(stand_in: Any) -> Iterator[Part]:
    (parts,) = attributes_of(stand_in)[ARGS]
    yield Part("", parts["weights"])
    yield from (Part(key, parts.get(key), aside=True) for key in _ASIDES)
