"""`load_model`: build a recovered model in the installed Keras."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from gpupickle.errors import GPUPickleError, LoadError, MissingCodeError, OptionError, require, warn
from gpupickle.files.open import File, StorageOptions
from gpupickle.keras import files, live, masks, recovery, usercode
from gpupickle.keras.graph import Layer
from gpupickle.keras.recovery import Recovered

_SHORTHANDS = {"accuracy", "acc", "crossentropy", "ce"}


def load_model(
    path: File,
    custom_objects: Mapping[str, Any] | None = None,
    architecture: recovery.Architecture = None,
    *,
    keras: int | None = None,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> Any:
    """Return the single-device model in an old Keras file, built in the installed Keras.

    Bytecode that the file holds is never run.

    :param path: An HDF5 file of a model or of its weights, or a Keras 2.2 pickle.
    :param custom_objects: The model's own layers and functions, by name. An error lists them.
    :param architecture: For a weights-only file, the result of ``to_json()`` or a path to it.
    :param keras: 3, or 2 for tf_keras. By default tf_keras is used if the program has imported it
        or ``TF_USE_LEGACY_KERAS`` is set.
    :param storage_options: For fsspec, when `path` is a URL.
    :param limits: As for :func:`gpupickle.load`.
    """
    if keras is not None:
        files.check_target(keras)
    stored = recovery.read_architecture(architecture)
    library = _choose_library(keras)
    objects = _known_objects(library, custom_objects)
    with files.reading(path, storage_options, limits) as content:
        recovered = recovery.recover(content, stored, _version_of(library), objects)
        return _build(recovered, library, objects)


load_model.__module__ = "gpupickle.keras"  # its public name, by which files refer to it


def _choose_library(keras: int | None) -> ModuleType:
    """Import the Keras that was asked for, or else the one that the program evidently uses."""
    if keras is None:
        is_legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
        name = "tf_keras" if is_legacy or "tf_keras" in sys.modules else "keras"
        if importlib.util.find_spec(name) is None and importlib.util.find_spec("tf_keras"):
            name = "tf_keras"
        return require(name, "loading a Keras model")
    if keras == 2 and importlib.util.find_spec("tf_keras") is not None:
        return require("tf_keras", "keras=2")
    library = require("keras", f"keras={keras}", "keras" if keras == 3 else "tf-keras")
    if _version_of(library) != keras:
        remedy = "pip install 'keras>=3'" if keras == 3 else "pip install tf-keras"
        raise OptionError(f"keras={keras} needs another Keras than the installed one: {remedy}")
    return library


def _version_of(library: ModuleType) -> int:
    return 3 if hasattr(library, "ops") else 2


def _known_objects(library: ModuleType, custom_objects: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**library.utils.get_custom_objects(), **(custom_objects or {})}


def _build(recovered: Recovered, library: ModuleType, objects: dict[str, Any]) -> Any:
    missing = {name: need for name, need in recovered.needs.items() if name not in objects}
    if missing:
        opening = "the model uses code that a file cannot carry:"
        raise MissingCodeError(f"{opening}\n{usercode.describe(missing)}")
    try:
        with library.utils.custom_object_scope(objects):
            model = _deserialize(recovered.config(), library, objects)
    except GPUPickleError:
        raise
    except Exception as error:
        cause = _first_cause(error)
        raise LoadError(f"{library.__name__} cannot build the recovered model: {cause}") from error
    _adjust(model, recovered.model, masks.repeating(recovered.model))
    for variable, array in live.pair_up(live.describe(model), recovered.model):
        live.assign(variable, array)
    if recovered.training:
        _compile(model, recovered.training, library, objects)
    return model


def _deserialize(config: dict[str, Any], library: ModuleType, objects: dict[str, Any]) -> Any:
    if _version_of(library) == 2:
        return library.layers.deserialize(config, objects, use_legacy_format=True)
    return library.layers.deserialize(config, objects)


def _first_cause(error: BaseException) -> str:
    """Keras wraps an error once for each model around it, quoting each one's whole config."""
    while (inner := error.__cause__ or error.__context__) and "config=" in str(error):
        error = inner
    return f"{type(error).__name__}: {error!s:.1000}"


def _adjust(built: Any, source: Layer, repeating: list[Layer]) -> None:
    """Set what not every Keras reads from a config."""
    if not source.trainable:
        built.trainable = False
    if source in repeating:
        built.forward_layer.zero_output_for_mask = built.backward_layer.zero_output_for_mask = None
    if source.kind == "TimeDistributed":
        _adjust(built.layer, source.inner["layer"], repeating)
    layers = {layer.name: layer for layer in built.layers} if source.graph else {}
    for child in source.children:
        if child.name in layers:
            _adjust(layers[child.name], child, repeating)


def _compile(
    model: Any, settings: dict[str, Any], library: ModuleType, objects: dict[str, Any]
) -> None:
    def revive(value: Any, module: ModuleType) -> Any:
        if isinstance(value, list):
            return [revive(item, module) for item in value]
        if isinstance(value, dict) and "class_name" not in value:
            return {key: revive(item, module) for key, item in value.items()}
        if isinstance(value, dict):
            return module.deserialize(value, objects)
        if value is not None and value not in objects and value not in _SHORTHANDS:
            module.get(value)  # so that an unknown name shows now, and not in `fit`
        return objects.get(value, value)

    try:
        with library.utils.custom_object_scope(objects):
            model.compile(
                optimizer=library.optimizers.deserialize(settings["optimizer_config"], objects),
                loss=revive(settings.get("loss"), library.losses),
                loss_weights=settings.get("loss_weights"),
                metrics=revive(settings.get("metrics"), library.metrics),
                weighted_metrics=revive(settings.get("weighted_metrics"), library.metrics),
            )
    except (ValueError, TypeError) as error:
        warn(
            "The model predicts, but is not compiled. Pass its own loss, metrics or optimizer in "
            f"custom_objects, or call compile. {_first_cause(error):.300}"
        )
