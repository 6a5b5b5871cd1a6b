"""Carry `compile` settings from the wrapper to the single-device model."""

from typing import Any

from gpupickle.keras.graph import Layer

_PER_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")
_RENAMED = {
    "cosine_proximity": "cosine_similarity",
    "cosine": "cosine_similarity",
    "kullback_leibler_divergence": "kl_divergence",
    "logcosh": "log_cosh",
}
_OBSOLETE = ("schedule_decay", "jit_compile", "is_legacy_optimizer")


def output_names(model: Layer) -> list[str]:
    return [x.call.layer.name for x in model.graph.outputs] if model.graph else []


def upgrade(stored: dict[str, Any], old: list[str], new: list[str], keras: int) -> dict[str, Any]:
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
