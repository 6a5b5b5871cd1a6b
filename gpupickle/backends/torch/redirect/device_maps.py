"""Redirect accelerate, and the maps by which it and transformers send layers to devices."""

import os
from collections.abc import Callable
from typing import Any

from gpupickle.backends.torch.redirect.devices import has_cuda, moved, name_of, with_arguments
from gpupickle.imports import import_name
from gpupickle.redirecting.patcher import RedirectPatcher

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def install(patcher: RedirectPatcher) -> None:
    placed = with_arguments(place_here)
    patcher.wrap_after_import("accelerate.big_modeling", {"dispatch_model": placed})
    loading = {"load_checkpoint_in_model": placed, "get_max_memory": _get_max_memory}
    patcher.wrap_after_import("accelerate.utils.modeling", loading)
    patcher.wrap_after_import("accelerate.state", {"PartialState.__init__": _init_state})


def place_here(arguments: dict[str, Any]) -> None:
    """Change each of a call's arguments that names GPUs, to name what they lead to."""
    for name in arguments.keys() & {"device_map", "main_device"}:
        asked = arguments[name]
        is_map = isinstance(asked, dict)
        arguments[name] = {k: _place(v) for k, v in asked.items()} if is_map else _place(asked)
    if arguments.get("max_memory"):
        arguments["max_memory"] = _room_here(arguments["max_memory"])


def _get_max_memory(original: Callable[..., Any], max_memory: Any = None) -> Any:
    return original(_room_here(max_memory)) if max_memory else _room_here(original(max_memory))


def _room_here(max_memory: dict[Any, Any]) -> dict[Any, Any]:
    """Give each device the memory of all those that lead to it."""
    in_bytes = import_name("accelerate.utils", "convert_file_size_to_int")
    room: dict[Any, Any] = {}
    for asked, size in max_memory.items():
        device = _place(asked)
        room[device] = room.get(device, 0) + (in_bytes(size) if isinstance(size, str) else size)
    return room


def _place(device: Any) -> Any:
    """A device as a map has it: a GPU's number, or a name. Each has one, as they are compared."""
    if not name_of(device) or (target := moved(device)) is device:
        return device
    return target.index or 0 if target.type == "cuda" else target.type


def is_all_for_gpus(device_map: Any) -> bool:
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    return all(name_of(device) or device in _AUTOMATIC for device in devices)


def _init_state(
    original: Callable[..., None], state: Any, /, cpu: bool = False, **options: Any
) -> None:
    """Have a launcher's workers form a group. Without a GPU, each would train by itself."""
    if int(os.environ.get("LOCAL_RANK", -1)) >= 0 and not has_cuda():
        cpu, options["backend"] = True, "gloo"
    original(state, cpu, **options)
