"""Redirect the parts of torch that take a device and are not operations on tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gpupickle.arrays.library import normalize, stands_for
from gpupickle.backends.torch.redirect import generators, transfers
from gpupickle.backends.torch.redirect.devices import TORCH, gpu, has_cuda, moved
from gpupickle.backends.torch.storage import MARK
from gpupickle.redirecting.patcher import RedirectPatcher

Function = Callable[..., Any]


def install(patcher: RedirectPatcher) -> None:
    patcher.wrap_briefly(torch, "Generator", _generator)
    patcher.wrap_everywhere(torch.random.fork_rng, "__wrapped__", generators.fork_rng)
    patcher.wrap_everywhere(torch, "set_default_device", _set_default_device)
    patcher.wrap_everywhere(torch, "from_dlpack", transfers.from_dlpack)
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


def _set_default_device(original: Function, device: Any) -> None:
    original(moved(device))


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
    if self.device_ids and _gpus(self.device_ids) == list(self.device_ids):
        return original(self, *args, **kwargs)
    return _call_on_gpu(self.module, args, kwargs)


def _call_on_gpu(module: Any, args: Any, kwargs: Any) -> Any:
    """Call a module with its inputs moved to it, as scattering them would."""
    weight = next(module.parameters(), None)
    device = gpu() if weight is None else weight.device
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    return module(*args, **kwargs)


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
    return _call_on_gpu(module, inputs, module_kwargs or {})


# Loading


def _restore_location(original: Function, storage: Any, location: str) -> Any:
    target = moved(location)
    restored = original(storage, str(target))
    if name := stands_for(target):
        setattr(restored, MARK, normalize(name))
    return restored


def _storage_to_gpu(
    original: Function, storage: Any, device: Any = None, non_blocking: bool = False
) -> Any:
    target = gpu(device)
    if target.type == "cuda":
        return original(storage, target.index, non_blocking)
    return (
        torch.empty(0, dtype=torch.uint8, device=storage.device)
        .set_(storage)
        .to(target)
        .untyped_storage()
    )
