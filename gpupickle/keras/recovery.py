"""From a file's content to the single-device model, step by step."""

import copy
import json
import os
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from gpupickle.errors import LoadError, OptionError, warn
from gpupickle.keras import keras1, keras2, keras3, masks, matching, usercode, writer
from gpupickle.keras.archive import Archive, Arrays
from gpupickle.keras.graph import Layer, parse, refusal
from gpupickle.keras.towers import remove_towers
from gpupickle.keras.usercode import CustomObject, find_needs, refuse_bytecode

Config = dict[str, Any]
Architecture = str | bytes | os.PathLike[str] | Mapping[str, Any] | None

PASS_IT = "Pass architecture=, the result of to_json() on the single-device model or a path to it."


@dataclass
class Recovered:
    model: Layer
    keras: int
    needs: dict[str, CustomObject]
    training: dict[str, Any] | None
    native: dict[str, Any] | None = None  # a config that Keras 3 wrote, and that stays as it is

    def config(self) -> dict[str, Any]:
        return copy.deepcopy(self.native or writer.spell(self.model, self.keras))


def recover(
    archive: Archive, architecture: Config | None, keras: int, supplied: Container[str] = ()
) -> Recovered:
    """Return the model in the terms of Keras 2 or 3. `supplied` names the user's own objects."""
    stored = _stored_config(archive, architecture)
    model, old_outputs = single_device(archive, architecture)
    if archive.has_optimizer_state:
        warn("The optimizer's state was left out, so further training starts it afresh.")
    if _is_keras3(stored):
        if keras != 3:
            raise LoadError("a model that Keras 3 described cannot be built in tf_keras.")
        refuse_bytecode(model, stored)
        adapt_arrays(model, archive)
        return Recovered(
            model, keras, {}, archive.training if architecture is None else None, stored
        )
    if archive.release < (2,):
        keras1.upgrade_graphs(model)
    keras2.upgrade_layers(model, archive.version)
    for layer in model.walk():  # the user may bring back a class that Keras 3 dropped
        layer.custom |= layer.kind in supplied and bool(keras3.REMOVED.fullmatch(layer.kind))
    usercode.replace_known(model, supplied)
    needs = find_needs(model, keras, supplied)
    masks.preserve(model, archive.version, keras)
    if keras == 3:
        keras3.upgrade(model)
    for graph in model.graphs():
        graph.sort()
    new_outputs = _output_names(model)
    settings = None
    if archive.training and architecture is None:
        settings = _compile_settings(archive.training, old_outputs, new_outputs, keras)
    return Recovered(model, keras, needs, settings)


def single_device(archive: Archive, architecture: Config | None) -> tuple[Layer, list[str]]:
    """Return the model without its towers, and the names that its outputs had with them."""
    stored = _stored_config(archive, architecture)
    model = _parsed(stored)
    outputs = _output_names(model)
    if architecture is None:
        matching.attach(model, groups_of(archive))
        _upgrade_arrays(model, archive)
        return remove_towers(model), outputs
    model = remove_towers(model)
    fill(model, archive)
    return model, outputs


def fill(model: Layer, archive: Archive) -> None:
    """Give a file's arrays to layers that come from elsewhere."""
    groups = groups_of(archive)
    if archive.config is not None:
        stored, _ = single_device(archive, None)
        groups = {layer.name: _flat(layer) for layer in stored.children}
    matching.attach_to_architecture(model, groups)
    if archive.config is None:
        _upgrade_arrays(model, archive)


def adapt_arrays(model: Layer, archive: Archive) -> None:
    """Make a file's arrays right for layers that are already those of Keras 3."""
    for leaf in model.leaves() if archive.release < (3,) else []:
        keras3.steepen_arrays(leaf)


def _flat(layer: Layer) -> Arrays:
    return [pair for leaf in layer.leaves() for pair in leaf.arrays]


def groups_of(archive: Archive) -> dict[str, Arrays]:
    if archive.release >= (2,):
        return archive.groups
    return {name: keras1.upgrade_names(arrays) for name, arrays in archive.groups.items()}


def _upgrade_arrays(model: Layer, archive: Archive) -> None:
    for leaf in model.leaves() if archive.from_theano else []:
        if any(array.ndim > 2 for _, array in leaf.arrays):
            raise refusal(leaf, "was trained with Theano, whose convolutions are mirrored")
    if archive.release < (2,):
        keras1.upgrade_arrays(model)
    keras2.upgrade_arrays(model)


def _parsed(stored: Mapping[str, Any]) -> Layer:
    model = parse(stored, wired=not _is_keras3(stored))
    if model.graph is None:
        raise LoadError(f"the config of {model.kind!r} lists no layers, so it cannot be rebuilt.")
    if (shape := model.config.pop("build_input_shape", None)) and model.graph.inputs:
        start = model.graph.inputs[0].call.layer.config
        start["batch_input_shape"] = start.get("batch_input_shape") or [None, *shape[1:]]
    for layer in model.walk():
        if layer.kind == "Merge":
            keras1.upgrade_merge(layer)
    if keras1.is_old(model):
        keras1.upgrade_configs(model)
    keras2.upgrade_kinds(model)
    return model


def _is_keras3(stored: Mapping[str, Any]) -> bool:
    text = json.dumps(stored)
    return any(sign in text for sign in ('"batch_shape":', '"keras_history":', '"DTypePolicy"'))


def _stored_config(archive: Archive, architecture: Config | None) -> Config:
    if architecture is None and archive.config is None:
        raise LoadError(f"it holds weights but no model. {PASS_IT}")
    return copy.deepcopy(architecture or archive.config)


def read_architecture(architecture: Architecture) -> Config | None:
    config: Any = architecture
    if config is None:
        return None
    if isinstance(config, os.PathLike) or (isinstance(config, str) and config.lstrip()[:1] != "{"):
        with open(config, "rb") as file:
            config = file.read()
    try:
        config = json.loads(config if isinstance(config, str | bytes) else json.dumps(config))
    except (ValueError, TypeError):
        config = None
    if not isinstance(config, dict) or not {"class_name", "config"} <= config.keys():
        raise OptionError("architecture must be what a model's to_json() returns, or a path to it")
    return config


# `compile` settings, carried from the wrapper to the single-device model

_PER_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")
_RENAMED = {
    "cosine_proximity": "cosine_similarity",
    "cosine": "cosine_similarity",
    "kullback_leibler_divergence": "kl_divergence",
    "logcosh": "log_cosh",
}
_OBSOLETE = ("schedule_decay", "jit_compile", "is_legacy_optimizer")


def _output_names(model: Layer) -> list[str]:
    return [x.call.layer.name for x in model.graph.outputs] if model.graph else []


def _compile_settings(
    stored: dict[str, Any], old: list[str], new: list[str], keras: int
) -> dict[str, Any]:
    """`old` and `new` name the model's outputs as it was stored and as it is now."""
    settings: dict[str, Any] = {"optimizer_config": _optimizer(stored["optimizer_config"], keras)}
    for key in _PER_OUTPUT:
        value = stored.get(key) or None
        if isinstance(value, dict) and "class_name" not in value:
            default: Any = {"loss": None, "loss_weights": 1.0}.get(key, [])
            values = [value.get(name, default) for name in old]
            if key.endswith("metrics"):
                values = [x if isinstance(x, list) else [x] for x in values]
            pairs = {name: x for name, x in zip(new, values, strict=True) if x not in (None, [])}
            is_by_name = len(set(new)) == len(new) > 1
            value = pairs if is_by_name else values[0] if len(new) == 1 else values
        elif value and key.endswith("metrics") and keras == 3:
            value = _per_output(value if isinstance(value, list) else [value], len(new))
        settings[key] = _respelled(value)
    return settings | {"sample_weight_mode": stored.get("sample_weight_mode")}


def _per_output(metrics: list[Any], outputs: int) -> list[Any]:
    """Keras 3 no longer applies a flat list to every output."""
    is_flat = not any(isinstance(metric, list) for metric in metrics)
    return [metrics] * outputs if is_flat and outputs > 1 else metrics


def _respelled(value: Any) -> Any:
    if isinstance(value, list):
        return [_respelled(item) for item in value]
    if isinstance(value, dict) and "class_name" in value:
        config = {k: v for k, v in value["config"].items() if (k, v) != ("reduction", "auto")}
        return {"class_name": value["class_name"], "config": config}
    if isinstance(value, dict):
        return {key: _respelled(item) for key, item in value.items()}
    return _RENAMED.get(value, value)


def _optimizer(stored: dict[str, Any], keras: int) -> dict[str, Any]:
    config = {k: v for k, v in stored["config"].items() if v is not None and k not in _OBSOLETE}
    if "lr" in config:
        config["learning_rate"] = config.pop("lr")
    decay = config.pop("decay", 0)
    # Nadam's `decay` was a constant of the method, and never a schedule.
    if decay and stored["class_name"] != "Nadam" and not isinstance(config["learning_rate"], dict):
        schedule = {"initial_learning_rate": config["learning_rate"], "decay_rate": decay}
        schedule["decay_steps"] = 1
        config["learning_rate"] = {"class_name": "InverseTimeDecay", "config": schedule}
    if keras == 3 and isinstance(config.get("learning_rate"), dict):
        config["learning_rate"] = {"module": "keras.optimizers.schedules"} | config["learning_rate"]
    return {"class_name": stored["class_name"], "config": config}
