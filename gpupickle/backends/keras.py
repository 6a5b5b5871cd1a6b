"""The rules for Keras 3 and tf_keras: live models, and the variables that hold their weights."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpupickle.keras import live, snapshot
from gpupickle.keras.stock import named_arrays
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.stubs import ARGS
from gpupickle.registry import TYPE_RULES, Accessor, Part

_SECOND = ("tf_keras.src.engine", "keras.src.engine")
_MODELS = ("keras.src.models.model.Model", *(f"{engine}.training.Model" for engine in _SECOND))
_LAYERS = ("keras.src.layers.layer.Layer", *(f"{engine}.base_layer.Layer" for engine in _SECOND))
_VARIABLES = (
    "keras.src.backend.common.variables.Variable",
    "keras.src.backend.common.variables.KerasVariable",
    "tensorflow.python.ops.variables.Variable",
)
# A stored model's other arrays.
_NOT_WEIGHTS = ("config", "objects", "states", "compile", "optimizer", "others")

TYPE_RULES.add("accessor", *_VARIABLES)(Accessor(live.values_of, live.assign))


@TYPE_RULES.add("reduce", *_MODELS)
def reduce_model(model: Any) -> Any:
    """Save a model as its parts, unless its class says how it is to be pickled."""
    methods = ("__reduce__", "__reduce_ex__")
    own = (x for x in type(model).__mro__[:-1] if not live.is_stock(x))
    if any(name in vars(cls) for cls in own for name in methods):
        return NotImplemented
    return snapshot.keras_model, (snapshot.take(model),)


@TYPE_RULES.add("parts", *_LAYERS)
def name_layer(layer: Any) -> Iterator[Part]:
    yield from (Part(*pair) for pair in named_arrays(live.describe(layer)).items())
    yield from (Part(key, None, not_a_weight=True) for key in _NOT_WEIGHTS)


@TYPE_RULES.add("fit", *_LAYERS)
def fit_weights(layer: Any, offered: Mapping[str, Any], origin: object) -> dict[str, Any]:
    own = {name.partition(".")[0] for name in named_arrays(live.describe(layer))}
    unwanted = set(_NOT_WEIGHTS) - own
    wanted = {name: x for name, x in offered.items() if name.partition(".")[0] not in unwanted}
    return live.fit(layer, wanted, origin)


def name_stored_model(stub: Any) -> Iterator[Part]:
    (parts,) = attributes_of(stub)[ARGS]
    yield Part("", parts["weights"])
    yield from (Part(key, parts.get(key), not_a_weight=True) for key in _NOT_WEIGHTS)
