"""Save tensors, storages, devices and generators."""

from typing import Any

import numpy as np

from gpupickle.arrays.devices import ACCELERATORS, kind_of
from gpupickle.arrays.lazy import LazyArray
from gpupickle.backends.torch.storage import import_torch, record_of
from gpupickle.objects.recipes import IGNORE, Call, DeviceValue, Name
from gpupickle.objects.stand_ins import is_stand_in
from gpupickle.registry import NAME_RULES, TYPE_RULES, ReplaceWith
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
    if kind not in ACCELERATORS and (kind != "cpu" or is_stand_in(make)):
        return make(kind) if index is None else make(kind, index)
    return session.placer.bind(
        DeviceValue(make("cpu"), "torch.device", kind if index is None else f"{kind}:{index}")
    )


@NAME_RULES.add("bind", "torch.device")
def bind_device(on_host: Any, device: str, extra: None) -> Any:
    return import_torch().device(current_session().placer.follow(device, "torch"))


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
    if not is_stand_in(generator) and (generator.device.type == "cpu") == (offset is None):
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
