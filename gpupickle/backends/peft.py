"""PEFT: the adapters that an earlier release saved."""

import dataclasses
from typing import Any

from gpupickle.backends.old_defaults import adding
from gpupickle.imports import import_name
from gpupickle.registry import BACKENDS, State, Upgrade, Upgrades
from gpupickle.unpickling.upgrades import CannotUpgrade


def _config(config: Any, state: State) -> State:
    """Add the options whose defaults are made anew, and so are not found on the class."""
    fields = dataclasses.fields(config)
    return {f.name: f.default_factory() for f in fields if callable(f.default_factory)} | state


def _wraps_its_layer(layer: Any, state: State) -> State:
    if "base_layer" not in state["_modules"]:
        raise CannotUpgrade("until 0.7 an adapter was a subclass of its layer, and now it wraps it")
    return state


def _variants(layer: Any, state: State) -> State:
    """DoRA has become one of several variants, each with an object of its own."""
    if "lora_variant" in state:
        return state
    names = [name for name, is_used in state.get("use_dora", {}).items() if is_used]
    if names and state["_modules"]["lora_magnitude_vector"]._parameters:
        raise CannotUpgrade("until 0.12 DoRA kept its weights in another way")
    variant = f"Dora{type(layer).__name__}Variant"
    made = {name: import_name("peft.tuners.lora.variants", variant)() for name in names}
    return {**state, "lora_variant": made}


def _lora(state: State) -> State:
    flags = {
        name: dict.fromkeys(state["r"], False) for name in ("use_dora", "use_rslora", "lora_bias")
    }
    return {
        **flags,
        "_caches": {},
        "ephemeral_gpu_offload": False,
        "cast_input_dtype_enabled": True,
    }


def _saved_modules(wrapper: Any, state: State) -> State:
    active = state["_active_adapter"]
    if "_adapters" in state:
        return state
    names = set(state["_modules"]["modules_to_save"])
    return {**state, "_adapters": names, "_active_adapter": active}


_ROWS = [
    Upgrade("PeftConfigMixin", "", _config),
    Upgrade("LoraLayer IA3Layer", "0.7", _wraps_its_layer),
    Upgrade("LoraLayer", "", adding(_lora)),
    Upgrade("LoraLayer", "0.16", _variants),
    Upgrade("ModulesToSaveWrapper", "", _saved_modules),
    Upgrade("DoraLinearLayer", "", adding(lambda _: {"_dora_cache": {}})),
    Upgrade(
        "lora.layer.Embedding",
        "",
        adding(
            lambda _: {"device_mesh": None, "tp_layer": None, "input_fns": {}, "output_fns": {}}
        ),
    ),
    Upgrade(
        "BaseTuner",
        "",
        adding(lambda _: {"targeted_module_names": [], "targeted_parameter_names": []}),
    ),
    Upgrade(
        "PeftModel",
        "",
        adding(
            lambda _: {"_adapters_disabled": False, "special_peft_forward_args": {"adapter_names"}}
        ),
    ),
]
BACKENDS.add("upgrades", "peft")(Upgrades(_ROWS, proven=("0.13", "0.22")))
