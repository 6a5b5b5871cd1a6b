"""Fit a loaded `Trainer` to the devices that its own have been mapped to."""

from typing import Any

from gpupickle.objects.attributes import vars_of
from gpupickle.objects.stand_ins import is_stand_in
from gpupickle.registry import TYPE_RULES

_TRAINERS = [
    f"{name}.trainer.trainer.Trainer" for name in ("lightning.pytorch", "pytorch_lightning")
]
_GPU_KINDS = {"CUDAAccelerator": "cuda", "MPSAccelerator": "mps"}


@TYPE_RULES.add("after_load", *_TRAINERS)
def fit_trainer(trainer: Any) -> None:
    """Choose the accelerator, the strategy and the precision anew, if the old ones no longer fit.

    The strategy's `torch.device` objects have followed the arrays, and so say where to go.
    """
    connector = vars(trainer).get("_accelerator_connector")
    old: Any = vars_of(connector).get("strategy")
    kind = _GPU_KINDS.get(type(vars_of(old).get("_accelerator")).__name__)
    if kind is None or is_stand_in(connector) or is_stand_in(old):
        return
    wanted = getattr(old, "parallel_devices", None) or [old.root_device]
    devices = list(dict.fromkeys(device for device in wanted if device.type == wanted[0].type))
    if devices == wanted and devices[0].type == kind:
        return
    on_cuda, precision = devices[0].type == "cuda", old.precision_plugin.precision
    trainer._accelerator_connector = type(connector)(
        accelerator=devices[0].type,
        devices=[device.index or 0 for device in devices] if on_cuda else 1,
        precision=precision if on_cuda or "mixed" not in precision else "32-true",
        use_distributed_sampler=connector.use_distributed_sampler,
    )
    new = trainer.strategy
    new.checkpoint_io, new.lr_scheduler_configs = old._checkpoint_io, old.lr_scheduler_configs
    new.optimizers = old.optimizers
    if old.lightning_module is not None:
        new.connect(old.lightning_module)
