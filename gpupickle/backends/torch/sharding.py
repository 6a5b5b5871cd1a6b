"""Tensors and modules that are spread over the ranks of a process group."""

import copyreg
from typing import Any

from gpupickle.arrays.devices import normalize
from gpupickle.arrays.gathering import ACTIVE, Gathering
from gpupickle.arrays.memory import Deferred
from gpupickle.arrays.record import Record
from gpupickle.backends.torch.storage import host_bytes, import_torch
from gpupickle.errors import SaveError
from gpupickle.format.strides import Layout
from gpupickle.objects.recipes import Name
from gpupickle.registry import TYPE_RULES

_PRIVATE = ("__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params")
_HOOKS = ("_forward", "_backward", "_state_dict", "_load_state_dict")


def _gathering() -> Gathering:
    gathering = ACTIVE.get()
    if gathering is None:
        raise SaveError(
            "it is sharded, and this rank has only a part of it; "
            "call dump(..., gather=True) on every rank"
        )
    return gathering


@TYPE_RULES.add(
    "reduce", "torch.distributed.tensor.DTensor", "torch.distributed.tensor._api.DTensor"
)
def reduce_sharded(tensor: Any) -> Any:
    layout = Layout.dense(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    whole = _gathering().add(str(layout), lambda: tensor.detach().full_tensor())
    memory = Deferred(lambda: host_bytes(whole()))
    record = Record(layout, "torch", normalize(str(tensor.device)), memory, 0, tensor)
    if isinstance(tensor, import_torch().nn.Parameter):
        return Name("torch.nn", "Parameter"), (record, tensor.requires_grad)
    return Name("torch", "Tensor.requires_grad_"), (record, tensor.requires_grad)


@TYPE_RULES.add(
    "reduce",
    "torch.distributed.fsdp.FSDPModule",
    "torch.distributed.fsdp._fully_shard._fully_shard.FSDPModule",
)
def reduce_sharded_module(module: Any) -> Any:
    """Save a module as its own class, which `fully_shard` made the last base of a new one."""
    _gathering()
    module.reshard()  # as `state_dict` does: the sharded parameters are the optimizer's
    make = copyreg._reconstructor  # type: ignore[attr-defined]
    state = module.__getstate__()
    return make, (type(module).__bases__[-1], object, None), state


@TYPE_RULES.add("edit_state", "torch.nn.modules.module.Module")
def edit_module(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Leave out the hooks and the state with which torch.distributed shards a module."""
    if ACTIVE.get() is None:
        return state
    state = {key: value for key, value in state.items() if not key.startswith(_PRIVATE)}
    tables = {k: v for k, v in state.items() if k.startswith(_HOOKS) and isinstance(v, dict)}
    theirs = {key for table in tables.values() for key in table if _is_distributed(table[key])}
    for name, table in tables.items():
        state[name] = type(table)((key, table[key]) for key in table if key not in theirs)
    return state


def _is_distributed(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(
        "torch.distributed"
    )


@TYPE_RULES.add(
    "reduce",
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel",
)
def refuse(sharded: Any) -> Any:
    raise SaveError("it is sharded in a way that cannot be gathered; save its full state dict")
