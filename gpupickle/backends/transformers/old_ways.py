"""Hooks with which a rebuilt model treats padding as it did. No option of today's does that.

Saved again, the model names them in `gpupickle.stored`, so their names and signatures are frozen.
"""

import inspect
from collections.abc import Callable
from typing import Any

from gpupickle.imports import dotted_name, frozen

_KEY = "gpupickle"  # in place of a hook's number, which one that the file has brought may have


def keep(model: Any, releases: list[int]) -> None:
    """Hook the parts of an old model that need it, before it is rebuilt."""
    for part in model.modules():
        for name in (dotted_name(base).rpartition(".modeling_")[2] for base in type(part).__mro__):
            if name in _AFTER and _AFTER[name](part):
                part._forward_hooks[_KEY] = blank_padding
            if name in _BEFORE and _BEFORE[name](part, releases):
                part._forward_pre_hooks[_KEY] = skip_padding
                part._forward_pre_hooks_with_kwargs[_KEY] = True


@frozen
def blank_padding(attention: Any, args: tuple[Any, ...], output: tuple[Any, Any]) -> Any:
    """Have a padded position attend to nothing, where it now attends to all alike."""
    (states, weights), attends = output, args[1].bool().any(-1, keepdim=True)
    return states * attends[:, 0], None if weights is None else weights * attends


@frozen
def skip_padding(model: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Number the positions by the mask, where padding now counts too."""
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | options
    mask: Any = given.get("attention_mask")
    if given.get("position_ids") is None and getattr(mask, "ndim", None) == 2:
        inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
        padded = -1 if model.config.model_type == "biogpt" else 1
        positions = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, padded)
        given["position_ids"] = positions[:, -inputs.shape[1] :]
    return (), given


def _has_its_own_softmax(attention: Any) -> bool:
    """As until 4.47, when its own dropout went too."""
    return type(attention.dropout).__name__ == "StableDropout"


def _numbered_by_its_mask(model: Any, releases: list[int]) -> bool:
    """As in all of version 4 but 4.52, which was the first to number its layers."""
    is_exception = 52 in releases and hasattr(model.layers[0].self_attn, "layer_idx")
    return bool(releases) and not is_exception


# By a class, as its module ends: whether an old instance needs the hook.
_AFTER = {
    "deberta.DisentangledSelfAttention": _has_its_own_softmax,
    "deberta_v2.DisentangledSelfAttention": _has_its_own_softmax,
}
_BEFORE: dict[str, Callable[[Any, list[int]], bool]] = {
    "biogpt.BioGptModel": _numbered_by_its_mask,
    "gpt_bigcode.GPTBigCodeModel": lambda model, _: not hasattr(model.h[0].attn, "scaling"),
}
