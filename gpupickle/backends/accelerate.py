"""accelerate, which wraps a module's `forward` to move its inputs and weights, or to autocast.

The wrappers are closures, which would tie a file to one Python. So a module is saved with its
own methods and with all of its weights, and its hooks are attached again where they are needed.
"""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from gpupickle.arrays.library import ACCELERATORS, kind_of
from gpupickle.imports import dotted_name, import_name, ours
from gpupickle.objects.recipes import DeviceValue
from gpupickle.objects.stubs import is_stub
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Path, State
from gpupickle.unpickling.session import current_session

_MODULE = "torch.nn.modules.module.Module"
_ALIGN = "accelerate.hooks.AlignDevicesHook"


@BACKENDS.add("redirect", "accelerate")
def redirect(patcher: Any) -> None:
    ours("backends.torch.redirect.device_maps.install")(patcher)


def _device_value(device: Any) -> DeviceValue | None:
    """The value for an index or a string that names a GPU. A `torch.device` follows by itself."""
    name = f"cuda:{device}" if type(device) is int else device
    if type(name) is str and kind_of(name) in ACCELERATORS:
        return DeviceValue("cpu", "accelerate.device", name, type(device) is int)
    return None


@NAME_RULES.add("bind", "accelerate.device")
def bind_device(on_host: str, device: str, is_index: bool) -> int | str:
    target = current_session().placer.follow(device, "torch")
    return int(target.partition(":")[2]) if is_index and kind_of(target) == "cuda" else target


@TYPE_RULES.add("device_fields", "accelerate.hooks.ModelHook")
def hook_fields(state: State) -> dict[Path, DeviceValue]:
    value = _device_value(state.get("execution_device"))
    return {("execution_device",): value} if value else {}


@TYPE_RULES.add("device_fields", _MODULE)
def device_map_fields(state: State) -> dict[Path, DeviceValue]:
    places = state.get("hf_device_map")
    items = places.items() if type(places) in (dict, OrderedDict) else ()  # type: ignore[union-attr]
    return {("hf_device_map", key): value for key, d in items if (value := _device_value(d))}


def _hooks(hook: Any) -> list[Any]:
    """The hooks that a hook is made of."""
    inner = getattr(hook, "hooks", None)
    return [each for part in inner for each in _hooks(part)] if inner else [hook]


def _can_be_attached_again(hook: Any) -> bool:
    """Whether a hook only moves things, and has offloaded no weights but its own module's."""
    is_stock = dotted_name(hook) in (_ALIGN, "accelerate.hooks.CpuOffload")
    return is_stock and not (getattr(hook, "offload", False) and hook.place_submodules)


@TYPE_RULES.add("edit_state", _MODULE)
def unwrap_module(module: Any, state: State) -> State:
    """Leave accelerate's wrappers out of a module's state, and put its offloaded weights in."""
    if "_hf_hook" in state:
        hooks = _hooks(state["_hf_hook"])
        if not all(map(_can_be_attached_again, hooks)):
            return state
        for hook in (hook for hook in hooks if getattr(hook, "offload", False)):
            for table in "_parameters", "_buffers":
                state[table] = _brought_back(state[table], hook.weights_map)
        state["forward"] = state.pop("_old_forward")
    elif "_original_forward" not in state:
        return state
    # Mixed precision may have been added before the hooks or after them.
    original = state.pop("_original_forward", None)
    if original is not None and not isinstance(original, functools.partial):
        state["forward"] = original
    if getattr(state.get("forward"), "__func__", None) is type(module).forward:
        del state["forward"]
    return {name: value for name, value in state.items() if not _is_move_warning(value)}


def _is_move_warning(value: Any) -> bool:
    """Whether this is the `to` or `cuda` that warns against moving a dispatched model."""
    return type(value) is FunctionType and hasattr(value, "_accelerate_added_attribute")


def _brought_back(tensors: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(tensors)
    for name, tensor in tensors.items():
        if tensor is not None and tensor.is_meta:
            values = weights[name].detach()
            found[name] = (
                values
                if type(tensor) is type(values)
                else type(tensor)(values, tensor.requires_grad)
            )
    return found


@TYPE_RULES.add("edit_state", _ALIGN)
def edit_hook(hook: Any, state: State) -> State:
    """Leave out the hook's table of addresses, and the weights that its module is saved with."""
    weights, source = None, hook.weights_map
    if hook.offload and not _can_be_attached_again(hook):  # read now, since they may be on a disk
        names = (key.removeprefix(getattr(source, "prefix", "")) for key in source)
        weights = {name: source[name] for name in names}
    return {**state, "weights_map": weights, "tied_params_map": None, "tied_params_names": set()}


@TYPE_RULES.add("after_load", _MODULE)
def attach_hooks(root: Any) -> None:
    """Attach the hooks that were saved without their wrappers, unless all are for the CPU."""
    if not _has_loose_hook(root):
        return
    hooks = {part: vars(part).pop("_hf_hook") for part in root.modules() if _has_loose_hook(part)}
    devices = {str(each.execution_device) for hook in hooks.values() for each in _hooks(hook)}
    if devices - {"cpu", "None"}:
        for part, hook in hooks.items():
            import_name("accelerate.hooks", "add_hook_to_module")(part, hook)


def _has_loose_hook(module: Any) -> bool:
    state = vars(module)
    return "_hf_hook" in state and "_old_forward" not in state and not is_stub(state["_hf_hook"])
