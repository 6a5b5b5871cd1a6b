"""What `redirect()` changes in Lightning: the settings of a `Trainer` or a `Fabric`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from gpupickle.arrays.devices import kind_of, normalize
from gpupickle.backends.torch.storage import Torch
from gpupickle.redirecting.block import RedirectPatcher, target_of
from gpupickle.registry import BACKENDS

_TORCH = Torch()
_KINDS = {"gpu": "cuda", "cuda": "cuda", "mps": "mps", "auto": "cuda"}
_KINDS |= {"CUDAAccelerator": "cuda", "MPSAccelerator": "mps"}
_MIXED = ("16", "bf16", "16-mixed", "bf16-mixed")
_FOR_SEVERAL_DEVICES = ("strategy", "num_nodes", "sync_batchnorm")


def install(package: str, patcher: RedirectPatcher) -> None:
    for name in {"Trainer", "Fabric"} & vars(sys.modules[package]).keys():
        patcher.wrap(getattr(sys.modules[package], name), "__init__", _init)


for _package in ("lightning", "pytorch_lightning", "lightning_fabric"):
    BACKENDS.add("redirect", _package)(functools.partial(install, _package))


def _init(original: Callable[..., None], /, *args: Any, **settings: Any) -> None:
    original(*args, **settings_here(settings))


def settings_here(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with the GPUs that they ask for replaced by the devices that those lead to."""
    asked = _devices_asked(settings.get("accelerator", "auto"), settings.get("devices", "auto"))
    targets = [target_of(device, _TORCH) for device in asked]
    if targets == asked:
        return settings
    kind = kind_of(targets[0])
    targets = list(dict.fromkeys(normalize(each) for each in targets if kind_of(each) == kind))
    devices = [int(each.partition(":")[2]) for each in targets] if kind == "cuda" else 1
    dropped = list(_FOR_SEVERAL_DEVICES if len(targets) == 1 else ())
    if kind != "cuda" and str(settings.get("precision")) in _MIXED:  # as for `torch.autocast`
        dropped.append("precision")
    kept = {name: value for name, value in settings.items() if name not in dropped}
    return {**kept, "accelerator": kind, "devices": devices}


def _devices_asked(accelerator: Any, devices: Any) -> list[str]:
    kind = _KINDS.get(accelerator if isinstance(accelerator, str) else type(accelerator).__name__)
    any_will_do = accelerator == "auto" and str(devices) in ("auto", "1")
    if kind is None or (any_will_do and not _TORCH.devices()):
        return []
    if str(devices) in ("auto", "-1"):
        return [each for each in _TORCH.devices() if kind_of(each) == kind] or [kind]
    if isinstance(devices, str):
        devices = devices.strip(" ,").split(",") if "," in devices else devices
    if isinstance(devices, int | str):
        devices = range(int(devices)) if str(devices).isdigit() else ()
    return [f"{kind}:{int(index)}" for index in devices or ()]
