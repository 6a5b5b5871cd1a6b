"""Configs, which are made again from their values, as they would be from their JSON."""

from collections.abc import Callable
from typing import Any

from gpupickle.imports import import_name, imported
from gpupickle.registry import State
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade, Upgrader, release

# These name code to fetch, or describe a run and not the model.
_DROPPED = {"auto_map", "fusion_config", "distributed_config", "use_pretrained_backbone"}
_SPELT_AS = {"_name_or_path": "name_or_path", "_output_attentions": "output_attentions"}


def _slides_in_all_layers(state: State) -> bool:
    """Until layers had types, a window was applied to those before `max_window_layers` too."""
    is_early = "layer_types" not in state and state.get("max_window_layers")
    return bool(is_early and state.get("use_sliding_window") and state.get("sliding_window"))


def _rotates_one_number(state: State) -> bool:
    """That widened each head by one, and so changed the scale of its scores."""
    width = state["hidden_size"] // state["num_attention_heads"]
    return int(width * state["partial_rotary_factor"]) == 1


def _dropped_its_mask(state: State) -> bool:
    """Earlier releases did so for an input that was too short for sparse attention."""
    is_sparse = state["is_encoder_decoder"] and state["attention_type"] == "block_sparse"
    return is_sparse and "output_attentions" in state


# By architecture: which configs of version 4 now give other outputs for the same weights.
_COMPUTES_OTHERWISE: dict[str, Callable[[State], bool]] = {
    **dict.fromkeys(("doge", "olmo3"), lambda state: True),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3"), _slides_in_all_layers),
    "bigbird_pegasus": _dropped_its_mask,
    "stablelm": _rotates_one_number,
    "yoso": lambda state: "_attn_implementation_internal" not in state,  # it misread its mask
}


class OldConfigs(dict[int, tuple[Any, State]]):
    """The configs that one load has upgraded, by id, each with the state in which it was saved."""

    def states(self, *configs: Any) -> list[State]:
        return [self[id(config)][1] for config in configs if id(config) in self]


def upgrade_config(config: Any, state: Any) -> Any:
    if type(state) is not dict or not _is_old(state):
        return state
    current_session().check_change(config, state)
    differs = _COMPUTES_OTHERWISE.get(config.model_type)
    if differs and "torchscript" in state and differs(state):  # as in version 4
        raise CannotUpgrade("with this config, its architecture now gives other outputs")
    if state.get("quantization_config"):
        raise CannotUpgrade("its weights are quantized")
    if state.get("use_timm_backbone") or (state.get("backbone") and not state["backbone_config"]):
        raise CannotUpgrade("its backbone would have to be fetched by name")
    try:
        made = type(config)(**_arguments(type(config), state))
    except Exception as error:  # each class has its own checks, and its own errors
        raise CannotUpgrade(f"its values are not accepted ({error!r})") from error
    # Every other way to attend gives the default's answers, and may need a package or a download.
    is_eager = state.get("_attn_implementation_internal", "eager") in ("eager", None)
    made._attn_implementation = "eager" if is_eager else None
    current_session().local(OldConfigs)[id(config)] = config, state
    return vars(made)


def _is_old(state: State) -> bool:
    """Whether an earlier minor release wrote a config, as the file says or else as its keys do."""
    here = release(imported("transformers", "__version__"))[:2]
    if written := current_session().local(Upgrader).writer.get("transformers"):
        return release(written)[:2] < here
    blank = import_name("transformers", "PreTrainedConfig")()
    return any(name.startswith("_") and name not in state for name in vars(blank))


def _arguments(cls: type, state: State) -> State:
    named = {_SPELT_AS.get(name, name): value for name, value in state.items()}
    if named.get("torchscript"):
        named["return_dict"] = False
    if named.get("_attn_implementation_internal") == "sdpa" and "attn_logit_softcapping" in named:
        named["attn_logit_softcapping"] = None  # which sdpa ignored
    return {
        name: _as_argument(value)
        for name, value in named.items()
        if not (name.startswith("_") or name in _DROPPED or _is_computed(cls, name))
    }


def _as_argument(value: Any) -> Any:
    is_config = isinstance(value, import_name("transformers", "PreTrainedConfig"))
    return value.to_dict() if is_config else value


def _is_computed(cls: type, name: str) -> bool:
    found = getattr(cls, name, None)
    return isinstance(found, property) and found.fset is None


def upgrade_generation_config(config: Any, state: Any) -> Any:
    """Add the newer options. None of them does anything until it is set."""
    if type(state) is not dict:
        return state
    current_session().local(OldConfigs)[id(config)] = config, state
    # From 4.47, which added the first of these, the default length did not count the prompt.
    if state.get("assistant_lookbehind") and state.get("max_length") == 20:
        state = {**state, "max_length": None}
    return {**vars(import_name("transformers", "GenerationConfig")()), **state}
