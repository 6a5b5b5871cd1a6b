"""Redirect `torch.distributed`: without CUDA a process group is gloo's, whose work is real."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from gpupickle.backends.torch.redirect.devices import (
    gpu,
    has_cuda,
    is_pretending,
    moved,
    name_of,
    with_arguments,
)
from gpupickle.backends.torch.redirect.precision import widened
from gpupickle.errors import NeedsGPUError
from gpupickle.imports import imported
from gpupickle.patching import wrap_for_good
from gpupickle.redirecting.models import like
from gpupickle.redirecting.patcher import RedirectPatcher

Function = Callable[..., Any]

_FOR_GPUS = ("nccl", "xccl", "undefined")  # the last is the accelerator's own, if there is one


def install(patcher: RedirectPatcher) -> None:
    if not dist.is_available():
        return
    ddp, c10d = torch.nn.parallel.DistributedDataParallel, dist.distributed_c10d
    patcher.wrap_everywhere(c10d, "init_process_group", _new_group)
    patcher.wrap_everywhere(c10d, "_new_group_with_tag", _new_group)
    patcher.wrap_everywhere(c10d, "barrier", _barrier)
    patcher.wrap_everywhere(c10d, "is_nccl_available", lambda real: real() or is_pretending())
    patcher.wrap(dist.device_mesh.DeviceMesh, "__init__", _init_mesh)
    patcher.wrap(ddp, "__init__", _init_ddp)
    patcher.wrap(ddp, "_pre_forward", _before_ddp_forward)
    patcher.wrap(ddp, "_passing_sync_batchnorm_handle", _check_on_gpu)
    patcher.wrap(torch.nn.SyncBatchNorm, "forward", _forward_norm)
    later: dict[str, dict[str, Function]] = {
        "distributed_c10d": {"split_group": _split_group},
        "tensor._api": {"_dtensor_init_helper": _make_sharded},
        "fsdp._init_utils": {"_check_module_states_for_sync_module_states": _check_on_gpu},
    }
    for module, wrappers in later.items():
        patcher.wrap_after_import(f"torch.distributed.{module}", wrappers)
    patcher.after_import("torch.distributed.fsdp", _install_in_fsdp)


@functools.cache
def install_for_models() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap_for_good(ddp, "_passing_sync_batchnorm_handle", _check_loaded_norm)


def _check_loaded_norm(original: Function, ddp: Any, module: Any) -> None:
    """A loaded SyncBatchNorm has its own redirect, though it is wrapped outside any scope."""
    norms = (each for each in module.modules() if isinstance(each, torch.nn.SyncBatchNorm))
    like(next(norms, None), _check_on_gpu)(original, ddp, module)


def _install_in_fsdp(patcher: RedirectPatcher) -> None:
    cls = imported("torch.distributed.fsdp", "FullyShardedDataParallel")
    patcher.wrap(cls, "__init__", _init_fsdp)


# Groups


@with_arguments
def _new_group(arguments: dict[str, Any]) -> None:
    if arguments.get("device_id") is not None:
        target = gpu(arguments["device_id"])
        arguments["device_id"] = target if target.type == "cuda" else None
    if has_cuda():
        return
    # A subgroup that names no backend has that of the whole.
    asked = arguments["backend"] or (dist.get_backend() if dist.is_initialized() else "undefined")
    arguments["backend"] = _for_the_host(asked)
    for name in arguments.keys() & {"pg_options", "backend_options"}:
        if "NCCL" in type(arguments[name]).__qualname__:  # which tune its streams and buffers
            arguments[name] = None


def _for_the_host(backend: str) -> str:
    """The CPU's backend, for one such as "nccl" or a list such as "cpu:gloo,cuda:nccl"."""
    pairs = (each.rpartition(":") for each in backend.lower().split(","))
    name = next((name for kind, _, name in pairs if kind in ("", "cpu")), "gloo")
    return "gloo" if name in _FOR_GPUS else name


def _split_group(original: Function, /, *args: Any, **options: Any) -> Any:
    if not has_cuda():
        raise NeedsGPUError("split_group needs NCCL and a real GPU. Without one, use new_group")
    return original(*args, **options)


@with_arguments
def _barrier(arguments: dict[str, Any]) -> None:
    arguments["device_ids"] = _gpus(arguments["device_ids"])


def _gpus(device_ids: Any) -> Any:
    """The GPUs that stand for those listed, or None if they lead to none."""
    targets = [gpu(device) for device in device_ids or ()]
    if targets and all(target.type == "cuda" for target in targets):
        return [torch.cuda._get_device_index(target, optional=True) for target in targets]
    return None


@with_arguments
def _init_mesh(arguments: dict[str, Any]) -> None:
    if name_of(arguments["device_type"]):
        arguments["device_type"] = gpu(arguments["device_type"]).type


def _make_sharded(original: Function, make: Function, /, *args: Any, **options: Any) -> Any:
    """torch can draw a new `DTensor` only on GPUs, but can fill one anywhere."""
    fill = {torch.rand: "uniform_", torch.randn: "normal_"}.get(make)
    if fill is None or has_cuda():
        return original(make, *args, **options)
    tensor = original(torch.empty, *args, **options)
    getattr(tensor.detach(), fill)()
    return tensor


# Wrappers of a model

# Where each wrapper that has lost its `device_ids` would have sent its inputs.
_INPUTS_GO_TO: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@with_arguments
def _init_ddp(arguments: dict[str, Any]) -> None:
    asked, output = arguments["device_ids"], arguments["output_device"]
    arguments["device_ids"] = _gpus(asked)
    arguments["output_device"] = moved(output) if has_cuda() else None
    if asked and not arguments["device_ids"]:
        _INPUTS_GO_TO[arguments["self"]] = gpu(asked[0])


def _before_ddp_forward(original: Function, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs, device = original(ddp, *args, **kwargs), _INPUTS_GO_TO.get(ddp)
    if device is None:
        return inputs
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)


@with_arguments
def _init_fsdp(arguments: dict[str, Any]) -> None:
    if arguments["device_id"] is not None or not has_cuda():
        arguments["device_id"] = gpu(arguments["device_id"])
    if not has_cuda():  # where it would keep the weights, they are already
        arguments["cpu_offload"] = None


def _check_on_gpu(original: Function, /, *args: Any) -> None:
    """Skip a check for what gloo can do with tensors on the CPU."""
    if has_cuda():
        original(*args)


# SyncBatchNorm, whose kernels torch has only for GPUs


class _SumOverRanks(torch.autograd.Function):  # type: ignore[misc]
    """Every rank's loss depends on the sum, so its gradient is a sum over the ranks too."""

    @staticmethod
    def forward(context: Any, tensor: Any, group: Any) -> Any:
        context.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _SumOverRanks.apply(gradient, context.group), None


def _forward_norm(original: Function, norm: Any, input: Any) -> Any:
    if not (norm.training and input.is_cpu and dist.is_initialized()):
        return original(norm, input)
    group = norm.process_group
    if dist.get_world_size(group) <= 1:
        return torch.nn.modules.batchnorm._BatchNorm.forward(norm, input)
    norm._check_input_dim(input)
    values = widened(input.movedim(1, -1))
    batch = tuple(range(input.ndim - 1))
    size = input.new_tensor([values.shape[:-1].numel()], dtype=torch.float64)
    totals = _SumOverRanks.apply(torch.cat([values.sum(batch), size]), group)
    count = totals[-1].item()
    if count < 2:
        raise ValueError("SyncBatchNorm needs more than 1 value per channel over all ranks")
    mean = (totals[:-1] / count).to(values.dtype)
    centred = values - mean
    squares = _SumOverRanks.apply(centred.square().sum(batch), group)
    if norm.track_running_stats:
        _track(norm, mean.detach(), squares.detach() / (count - 1))
    result = centred * (squares / count + norm.eps).rsqrt()
    result = result if norm.weight is None else result * norm.weight
    result = result if norm.bias is None else result + norm.bias
    return result.to(input.dtype).movedim(-1, 1)


def _track(norm: Any, mean: Any, variance: Any) -> None:
    norm.num_batches_tracked.add_(1)
    share = 1 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum
    for running, new in (norm.running_mean, mean), (norm.running_var, variance):
        running.lerp_(new.to(running.dtype), share)
