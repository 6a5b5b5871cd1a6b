"""Lightning, under each of its names: fit a new or a loaded `Trainer` to the devices here."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from gpupickle.arrays.library import kind_of, normalize
from gpupickle.backends.torch.storage import Torch
from gpupickle.objects.attributes import vars_of
from gpupickle.objects.stubs import is_stub
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.redirecting.scope import target_of
from gpupickle.registry import BACKENDS, TYPE_RULES

_TORCH = Torch()
_TRAINERS = [
    f"{name}.trainer.trainer.Trainer" for name in ("lightning.pytorch", "pytorch_lightning")
]
_GPU_KINDS = {"CUDAAccelerator": "cuda", "MPSAccelerator": "mps"}
_KINDS = {"gpu": "cuda", "cuda": "cuda", "mps": "mps", "auto": "cuda", **_GPU_KINDS}
_MIXED = ("16", "bf16", "16-mixed", "bf16-mixed")
_FOR_SEVERAL_DEVICES = ("strategy", "num_nodes", "sync_batchnorm")


def _keeps(precision: Any, kind: str) -> bool:
    """Whether a precision stays. Only CUDA's is mixed: a redirect's `autocast` lowers none."""
    return kind == "cuda" or str(precision) not in _MIXED


# In a redirect: the settings of a `Trainer` or a `Fabric`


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
    if kind == "cpu" and int(os.environ.get("WORLD_SIZE", 1)) > 1:  # or each would train by itself
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", len(asked)))
        dropped = [] if "ddp" in str(settings.get("strategy")).lower() else ["strategy"]
    if not _keeps(settings.get("precision"), kind):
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


# In a load


@TYPE_RULES.add("after_load", *_TRAINERS)
def fit_trainer(trainer: Any) -> None:
    """Choose the accelerator, the strategy and the precision anew, if the old ones no longer fit.

    The strategy's `torch.device` objects have followed the arrays, and so say where to go.
    """
    connector = vars(trainer).get("_accelerator_connector")
    old: Any = vars_of(connector).get("strategy")
    kind = _GPU_KINDS.get(type(vars_of(old).get("_accelerator")).__name__)
    if kind is None or is_stub(connector) or is_stub(old):
        return
    wanted = getattr(old, "parallel_devices", None) or [old.root_device]
    devices = list(dict.fromkeys(device for device in wanted if device.type == wanted[0].type))
    if devices == wanted and devices[0].type == kind:
        return
    on_cuda, precision = devices[0].type == "cuda", old.precision_plugin.precision
    trainer._accelerator_connector = type(connector)(
        accelerator=devices[0].type,
        devices=[device.index or 0 for device in devices] if on_cuda else 1,
        precision=precision if _keeps(precision, devices[0].type) else "32-true",
        use_distributed_sampler=connector.use_distributed_sampler,
    )
    new = trainer.strategy
    new.checkpoint_io, new.lr_scheduler_configs = old._checkpoint_io, old.lr_scheduler_configs
    new.optimizers = old.optimizers
    if old.lightning_module is not None:
        new.connect(old.lightning_module)
