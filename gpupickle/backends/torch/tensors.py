"""Save tensors, storages, devices and generators."""

import copyreg
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.library import ACCELERATORS, kind_of, normalize, stands_for
from gpupickle.arrays.memory import ACTIVE, Deferred, Gathering
from gpupickle.arrays.record import Reached, Record, is_gapless, reaches_of
from gpupickle.backends.torch.records import host_bytes, record_of
from gpupickle.backends.torch.storage import bytes_of, host_device, import_torch
from gpupickle.errors import SaveError
from gpupickle.format.strides import Layout
from gpupickle.objects.recipes import IGNORE, Call, DeviceValue, Name
from gpupickle.objects.stubs import is_stub
from gpupickle.registry import NAME_RULES, TYPE_RULES, PlainSave, ReplaceWith
from gpupickle.unpickling.allowed import QUANTIZED
from gpupickle.unpickling.session import current_session

_PARAMETER = Name("torch.nn", "Parameter")
_AS_SUBCLASS = Name("torch", "Tensor.as_subclass")
_REQUIRES_GRAD = Name("torch", "Tensor.requires_grad_")
_CONJUGATE = Name("torch", "conj")
_NEGATE = Name("torch", "_neg_view")
_PER_TENSOR = Name("torch", "_make_per_tensor_quantized_tensor")
_PER_CHANNEL = Name("torch", "_make_per_channel_quantized_tensor")
_SPARSE = Name("torch._utils", "_rebuild_sparse_tensor")  # in the index, for placement to see
_DEVICE = Name("torch", "device")
_GENERATOR = Name("torch", "Generator")
_SET_STATE = Name("torch", "Generator.set_state")
_MANUAL_SEED = Name("torch", "Generator.manual_seed")
_FROM_NUMPY = Name("torch", "from_numpy")


@TYPE_RULES.add("reduce", "torch.Tensor")
def reduce_tensor(tensor: Any) -> Any:
    """Save a tensor. Its hooks and `.grad` are dropped, as torch drops them."""
    torch, cls = import_torch(), type(tensor)
    if cls is torch.Tensor:
        values = _values(tensor)
        if not (tensor.requires_grad or tensor.__dict__):
            return values
        made = _REQUIRES_GRAD(values, tensor.requires_grad)
    elif cls is torch.nn.Parameter:
        made = _PARAMETER(_values(tensor), tensor.requires_grad)
    elif _pickles_itself(cls):
        return NotImplemented
    else:
        with torch._C.DisableTorchFunctionSubclass():
            made = _REQUIRES_GRAD(_AS_SUBCLASS(_values(tensor), cls), tensor.requires_grad)
    return *made.reduced, *_state(tensor)


def _pickles_itself(cls: Any) -> bool:
    """Whether a subclass has a reduction of its own, or only wraps other tensors."""
    torch = import_torch()
    standard = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    wraps = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return wraps or cls.__reduce_ex__ not in standard


def _state(tensor: Any) -> tuple[Any, ...]:
    """The end of a reduce tuple. `Tensor.__setstate__` takes no attributes, hence `setattr`."""
    torch = import_torch()
    state = torch._utils._get_obj_state(tensor)
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        return (state,)
    parts = state if isinstance(state, tuple) else (state,)
    calls = [Call(setattr, tensor, *item) for part in parts for item in (part or {}).items()]
    return (calls, None, None, IGNORE) if calls else ()


def _values(tensor: Any) -> Any:
    """A plain tensor of the same values, which needs no gradient."""
    torch = import_torch()
    if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested):
        if not tensor.is_quantized:
            values: Any = record_of(tensor)
            values = _CONJUGATE(values) if tensor.is_conj() else values
            return _NEGATE(values) if tensor.is_neg() else values
        if integers := QUANTIZED.get(str(tensor.dtype).removeprefix("torch.")):
            return _quantized(tensor, record_of(tensor, getattr(torch, integers)))
    function, args = tensor.detach()._reduce_ex_internal(5)
    is_sparse = function is torch._utils._rebuild_sparse_tensor
    return Call(_SPARSE if is_sparse else function, *args)


def _quantized(tensor: Any, integers: Any) -> Call:
    if tensor.qscheme() == import_torch().per_tensor_affine:
        return _PER_TENSOR(integers, tensor.q_scale(), tensor.q_zero_point())
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return _PER_CHANNEL(integers, scales, zeros, tensor.q_per_channel_axis())


@TYPE_RULES.add("reduce", "torch.storage.UntypedStorage", "torch.storage.TypedStorage")
def reduce_storage(storage: Any) -> Any:
    torch = import_torch()
    typed = isinstance(storage, torch.TypedStorage)
    untyped = storage._untyped_storage if typed else storage
    dtype = storage.dtype if typed else torch.uint8
    if untyped.device.type == "meta" or str(dtype).startswith("torch.q"):
        return NotImplemented
    tensor = torch.empty(0, dtype=dtype, device=untyped.device).set_(untyped)
    return Name("torch", "Tensor.storage" if typed else "Tensor.untyped_storage"), (tensor,)


@TYPE_RULES.add("as_device_value", "torch.device")
def reduce_device(device: Any) -> Any:
    if device.type != "cpu" and device.type not in ACCELERATORS:
        return NotImplemented
    return DeviceValue(_DEVICE("cpu"), "torch.device", str(device))


@NAME_RULES.add("call", "torch.device")
def rebuild_device(kind: str, index: int | None = None) -> Any:
    session = current_session()
    make = session.names.original("torch", "device")
    if kind not in ACCELERATORS and (kind != "cpu" or is_stub(make)):
        return make(kind) if index is None else make(kind, index)
    return session.placer.bind(
        DeviceValue(make("cpu"), "torch.device", kind if index is None else f"{kind}:{index}")
    )


@NAME_RULES.add("bind", "torch.device")
def bind_device(on_host: Any, device: str, extra: None) -> Any:
    target = current_session().placer.follow(device, "torch")
    return host_device(gpu) if (gpu := stands_for(target)) else import_torch().device(target)


@TYPE_RULES.add("reduce", "torch._C.Generator")
def reduce_generator(generator: Any) -> Any:
    """Save a generator. Its state goes as a NumPy array, which no mapping of "cpu" can move."""
    state = np.array(generator.get_state().tolist(), np.uint8)
    if generator.device.type == "cpu":
        return _SET_STATE(_GENERATOR(), _FROM_NUMPY(state))
    reseeded = _MANUAL_SEED(_GENERATOR(), generator.initial_seed())
    return DeviceValue(reseeded, "torch.generator", str(generator.device), state.tobytes())


@TYPE_RULES.add("repair", "torch._C.Generator")
def repair_generator(generator: Any, state: tuple[int, int | None, Any]) -> Any:
    """Fit a generator's state to the device that it is on now. Only a GPU's has an offset."""
    session, (seed, offset, data) = current_session(), state
    if not is_stub(generator) and (generator.device.type == "cpu") == (offset is None):
        return seed, offset, data.cpu()
    if offset is None:
        return state
    fresh = session.names.original("torch", "Generator")()
    reseeded = session.names.original("torch", "Generator.manual_seed")(fresh, seed)
    return ReplaceWith(
        session.placer.bind(
            DeviceValue(
                reseeded,
                "torch.generator",
                "cuda",
                bytes((np.asarray(data) if isinstance(data, LazyArray) else data).tolist()),
            )
        )
    )


@NAME_RULES.add("bind", "torch.generator")
def bind_generator(on_host: Any, device: str, state: bytes) -> Any:
    """Make a generator. Between kinds of device, whose algorithms differ, only the seed carries."""
    torch = import_torch()
    target = current_session().placer.follow(device, "torch")
    generator = torch.Generator(target)
    if kind_of(target) != kind_of(device):
        return generator.manual_seed(on_host.initial_seed())
    return generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


# torch in ordinary pickles, among them those of ``torch.save(pickle_module=gpupickle)``.

_STORAGES = ("torch.storage.UntypedStorage", "torch.storage.TypedStorage")


@TYPE_RULES.add("reduce_plainly", "torch.Tensor")
def reduce_tensor_plainly(tensor: Any, save: PlainSave) -> Any:
    """Reduce a tensor as torch does, but over a copy of its storage on the CPU."""
    reduced = tensor.__reduce_ex__(save.protocol)
    is_strided = tensor.layout is import_torch().strided and not tensor.is_nested
    return _on_cpu(reduced, save, tensor if is_strided and not tensor.is_quantized else None)


@TYPE_RULES.add("reduce_plainly", *_STORAGES)
def reduce_storage_plainly(storage: Any, save: PlainSave) -> Any:
    return _on_cpu(storage, save).__reduce__()


def _on_cpu(part: Any, save: PlainSave, tensor: Any = None) -> Any:
    """Replace the storages in nested tuples. `tensor` is the one that they belong to."""
    torch = import_torch()
    if type(part) is tuple:
        return tuple(_on_cpu(item, save, tensor) for item in part)
    if isinstance(part, torch.TypedStorage):
        untyped = _on_cpu(part._untyped_storage, save, tensor)
        return torch.TypedStorage(wrap_storage=untyped, dtype=part.dtype, _internal=True)
    if not isinstance(part, torch.UntypedStorage) or part.device.type == "meta":
        return part
    is_its_own = tensor is not None and tensor.untyped_storage()._cdata == part._cdata
    return _copy_of(part, tensor if is_its_own else bytes_of(part), save)


def _copy_of(storage: Any, view: Any, save: PlainSave) -> Any:
    """A storage on the CPU that all the views share. Each adds its bytes; the rest are zeros."""
    record, nbytes = record_of(view), storage.nbytes()
    start = storage.data_ptr() if view.is_cpu else 0
    reaches = reaches_of(record)
    if storage._cdata not in save.copies:
        is_whole = view.is_cpu and is_gapless(reaches, start, start + nbytes)
        save.copies[storage._cdata] = storage, storage if is_whole else _zeros(nbytes)
        # Pickle writes the storage again for each view, and a load ties those that are equal.
        others = () if is_whole else save.arrays()
        reaches += (
            each for other in others if other.memory == record.memory for each in reaches_of(other)
        )
    _, copy = save.copies[storage._cdata]
    if copy is not storage:
        record.memory.synchronize()
        Reached(record.memory, reaches).read_over(start, copy.data_ptr(), nbytes)
    return copy


def _zeros(nbytes: int) -> Any:
    return import_torch().UntypedStorage(nbytes).fill_(0)


def place_storage(pid: Any) -> Any:
    """Have ``torch.load`` put a storage where the placement rules say, not where it was."""
    match pid:
        case ("storage", kind, key, str(location), *rest) if kind_of(location) in (
            "cpu",
            *ACCELERATORS,
        ):
            _, target = current_session().placer.locate("torch", location)
            return "storage", kind, key, target, *rest
    return pid


# Tensors and modules that are spread over the ranks of a process group.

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
