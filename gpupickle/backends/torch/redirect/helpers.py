"""Redirect the parts of torch that take a device and are not operations on tensors."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._device import DeviceContext

from gpupickle.backends.torch.redirect.devices import (
    TORCH,
    gpu,
    has_cuda,
    moved,
    name_of,
    with_arguments,
)
from gpupickle.redirecting.scope import RedirectPatcher

Function = Callable[..., Any]


def install(patcher: RedirectPatcher) -> None:
    patcher.wrap_class(torch, "Generator", _generator)
    patcher.wrap_everywhere(torch, "set_default_device", _set_default_device)
    patcher.wrap(DeviceContext, "__torch_function__", _apply_default_device)
    patcher.wrap(torch.autocast, "__init__", _init_autocast)
    patcher.wrap(
        getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "__init__", _init_scaler
    )
    patcher.wrap(torch.nn.DataParallel, "__init__", _init_data_parallel)
    patcher.wrap(torch.nn.DataParallel, "forward", _forward_data_parallel)
    patcher.wrap_everywhere(torch.nn.parallel, "data_parallel", _data_parallel)
    patcher.wrap(torch.optim.Optimizer, "add_param_group", _add_param_group)
    patcher.wrap(torch.serialization, "default_restore_location", _restore_location)
    patcher.wrap(torch.UntypedStorage, "cuda", _storage_to_gpu)


def _generator(original: Function, device: Any = "cpu") -> Any:
    return original(moved(device))


def _add_param_group(original: Function, optimizer: Any, param_group: Any) -> None:
    """`capturable=True`, which is for CUDA graphs, makes `step` fail on other devices."""
    original(optimizer, param_group)
    if param_group.get("capturable") and not has_cuda():
        param_group["capturable"] = False


# The default device


def _set_default_device(original: Function, device: Any) -> None:
    original(moved(device))


def _apply_default_device(original: Function, context: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A default that was set before the scope is filled in after our own mode has had its turn."""
    return original(SimpleNamespace(device=moved(context.device)), *args, **kwargs)


# Mixed precision, which is switched off so that the results are those of code for the CPU


@with_arguments
def _init_autocast(arguments: dict[str, Any]) -> None:
    if name_of(arguments["device_type"]) and not _keeps_kind(arguments["device_type"]):
        arguments["enabled"] = False


@with_arguments
def _init_scaler(arguments: dict[str, Any]) -> None:
    if not _keeps_kind(arguments.get("device", "cuda")):
        arguments["enabled"] = False


def _keeps_kind(device: Any) -> bool:
    return bool(gpu(device).type == torch.device(device).type)


# DataParallel


def _gpus(device_ids: Any) -> list[int]:
    """The GPUs that stand for those listed. If the first is not a GPU, there are none."""
    asked = range(max(1, len(TORCH.devices()))) if device_ids is None else device_ids
    targets = [gpu(device) for device in asked]
    if not targets or targets[0].type != "cuda":
        return []
    return list(dict.fromkeys(each.index or 0 for each in targets if each.type == "cuda"))


def _output(device: Any) -> Any:
    return device if device is None or device == -1 else moved(device)


def _init_data_parallel(
    original: Function,
    self: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    if gpus := _gpus(device_ids):
        original(self, module, gpus, _output(output_device), dim)
    else:  # as torch leaves it on a machine with no GPU
        torch.nn.Module.__init__(self)
        self.module, self.device_ids, self.output_device = module, [], None


def _forward_data_parallel(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One that torch itself has unpickled still lists the GPUs that it was saved with."""
    if _gpus(self.device_ids) == list(self.device_ids):
        return original(self, *args, **kwargs)
    return self.module(*args, **kwargs)


def _data_parallel(
    original: Function,
    module: Any,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    if gpus := _gpus(device_ids):
        return original(module, inputs, gpus, _output(output_device), dim, module_kwargs)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return module(*inputs, **module_kwargs or {})


# Loading


def _restore_location(original: Function, storage: Any, location: str) -> Any:
    return original(storage, str(moved(location)))


def _storage_to_gpu(
    original: Function, storage: Any, device: Any = None, non_blocking: bool = False
) -> Any:
    target = gpu(device)
    if target.type == "cuda":
        return original(storage, target.index, non_blocking)
    return torch.serialization.default_restore_location(storage.cpu(), str(target))
