"""What transformers asks of a GPU: a `device_map`, flash attention and a trainer's precision."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.imports import exists, is_present, ours, package_of
from gpupickle.patching import wrap_for_good
from gpupickle.registry import BACKENDS, TYPE_RULES

Function = Callable[..., Any]

_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}
_COPIES = ("_attn_implementation", "attn_implementation")  # which a layer keeps of its config's
# By id: the configs that asked for flash attention, and have been given another.
_WERE_FLASH: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _has_cuda() -> bool:
    return bool(ours("backends.torch.redirect.devices.has_cuda")())


# Flash attention


def _lacks(attention: Any, has_cuda: bool) -> bool:
    """Whether this names a flash attention that cannot run here."""
    if "flash" not in str(attention):
        return False
    package = _PACKAGES.get(attention)
    return not has_cuda or bool(package and not is_present(package, "__name__"))


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)


def _replace_flash(cls: Any, config: Any, has_cuda: bool) -> str:
    """Give a model's configs the attention that computes what flash does, and return its name."""
    configs = list(_configs(config))
    is_capped = any(getattr(each, "attn_logit_softcapping", None) for each in configs)
    plain = "sdpa" if cls._supports_sdpa and not is_capped else "eager"  # sdpa has no cap
    for each in configs:
        if _lacks(each._attn_implementation, has_cuda):
            each._attn_implementation_internal = plain
            _WERE_FLASH[id(each)] = each
            _follow_masks()
    return plain


@TYPE_RULES.add("after_load", "transformers.modeling_utils.PreTrainedModel")
def fit_attention(model: Any) -> None:
    """Have a model that was saved with flash attention do without it, if it cannot run here."""
    config = vars(model).get("config")
    if not any("flash" in str(getattr(c, "_attn_implementation", "")) for c in _configs(config)):
        return
    has_cuda = any(weight.device.type == "cuda" for weight in model.parameters())
    plain = _replace_flash(model, config, has_cuda)
    for layer in model.modules() if id(config) in _WERE_FLASH else ():
        vars(layer).update({n: plain for n in _COPIES if _lacks(vars(layer).get(n), has_cuda)})
        # A few architectures have a subclass of their eager layer for it.
        cls = type(layer)
        if cls.__name__.endswith("FlashAttention2") and package_of(cls) == "transformers":
            layer.__class__ = cls.__base__


def _choose_attention(
    original: Function, model: Any, /, attn_implementation: Any, *args: Any, **options: Any
) -> Any:
    if _lacks(attn_implementation, _has_cuda()):
        model.config._attn_implementation_internal = attn_implementation
        attn_implementation = _replace_flash(model, model.config, _has_cuda())
    return original(model, attn_implementation, *args, **options)


def _enable_flash(original: Function, cls: Any, /, config: Any, *args: Any, **options: Any) -> Any:
    """The same, in releases up to 4.53."""
    _replace_flash(cls, config, _has_cuda())
    return config if id(config) in _WERE_FLASH else original(cls, config, *args, **options)


@functools.cache
def _follow_masks() -> None:
    """This serves calls from outside any scope, and acts only on a config that has lost flash."""
    if exists("transformers.masking_utils", "_preprocess_mask_arguments"):
        masks = sys.modules["transformers.masking_utils"]
        wrap_for_good(masks, "_preprocess_mask_arguments", _prepare_mask)


def _prepare_mask(original: Function, config: Any, /, *args: Any, **options: Any) -> Any:
    """Keep apart the sequences that are packed in one row, as flash attention does.

    The others look for them only where there is neither a mask nor a cache, even an empty one.
    """
    if id(config) in _WERE_FLASH and len(args) > 3:
        inputs, mask, cache, positions, *rest = args
        is_row = getattr(positions, "ndim", 0) == 2 and len(inputs) == 1
        is_unmasked = mask is None or (getattr(mask, "ndim", 0) == 2 and mask.all())
        is_new = cache is None or not (cache.is_compileable or cache.get_seq_length())
        if is_row and is_unmasked and is_new and (positions.diff() != 1).any():
            args = inputs, None, None, positions, *rest
    return original(config, *args, **options)


# Loading and training


def _from_pretrained(original: Function, /, *args: Any, **options: Any) -> Any:
    """It loads on threads of its own, and so must be told of the devices that are here."""
    asked = options.get("device_map")
    ours("backends.torch.redirect.device_maps.place_here")(options)
    result = original(*args, **options)
    if ours("backends.torch.redirect.device_maps.is_all_for_gpus")(asked):
        for module in (result[0] if isinstance(result, tuple) else result).modules():
            ours("backends.torch.redirect.transfers.count_as_on_gpu")(module)
    return result


def _check_training(original: Function, arguments: Any) -> None:
    """Train in full precision, as under a redirect's `autocast`. The others would be refused."""
    if not (arguments.use_cpu or _has_cuda()):
        arguments.fp16 = arguments.bf16 = arguments.tf32 = False
        arguments.fp16_full_eval = arguments.bf16_full_eval = False
    original(arguments)


_PATCHES: dict[str, dict[str, Function]] = {
    "modeling_utils": {
        "PreTrainedModel.from_pretrained": _from_pretrained,
        "PreTrainedModel._check_and_adjust_attn_implementation": _choose_attention,
        "PreTrainedModel._check_and_enable_flash_attn_2": _enable_flash,
    },
    "training_args": {"TrainingArguments.__post_init__": _check_training},
}


@BACKENDS.add("redirect", "transformers")
def install(patcher: Any) -> None:
    for module, wrappers in _PATCHES.items():
        patcher.wrap_after_import(f"transformers.{module}", wrappers)
