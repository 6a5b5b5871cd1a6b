"""Rebuild the storages and tensors of torch's own pickles, with torch or without it.

A storage is a `TypedStorage`, or where torch is not to be had, a flat NumPy array.
"""

import functools
import pickle
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.lazy import LazyArray, LazyStorage
from gpupickle.arrays.library import is_host, normalize
from gpupickle.backends.python import set_attribute
from gpupickle.backends.torch.storage import SPARSE, TORCH, import_torch
from gpupickle.errors import LoadError, SaveError
from gpupickle.files.source import Source
from gpupickle.format.strides import Array, Layout, itemsize
from gpupickle.imports import dotted_name, imported, ours
from gpupickle.loading import detect
from gpupickle.objects.recipes import Name
from gpupickle.objects.stubs import EFFECTS, Missing, is_stub, make_stub
from gpupickle.registry import NAME_RULES, TYPE_RULES, Placeholder, ReplaceWith
from gpupickle.unpickling.allowed import QUANTIZED, STORAGE_TYPES, TENSOR_TYPES
from gpupickle.unpickling.loop import raw_bytes
from gpupickle.unpickling.names import REPLACED_NAMES
from gpupickle.unpickling.placement import Block
from gpupickle.unpickling.session import current_session

_WHOLE_TENSOR = "backends.torch.distributed.whole_tensor"
_SHARDED = r"torch\.distributed\..*\.(D|Sharded)Tensor"
_OLD_TENSORS = [f"{module}.{k}Tensor" for module in ("torch", "torch.cuda") for k in TENSOR_TYPES]
_TENSORS = ("torch.Tensor", "torch.autograd.variable.Variable", *_OLD_TENSORS)
_STORAGES = [f"{module}.{k}Storage" for module in ("torch", "torch.cuda") for k in STORAGE_TYPES]


class StorageType(NamedTuple):
    """The elements of a storage."""

    name: str
    dtype: str  # of the elements as they are stored

    @classmethod
    def named(cls, name: str) -> "StorageType":
        return cls(name, QUANTIZED.get(name, "uint8") if name[0] == "q" else name)

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def word(self) -> int:
        """The bytes that are reversed together under the other byte order."""
        return self.itemsize // (2 if self.dtype.startswith("complex") else 1)


_TYPES = {
    spelling.format(kind): StorageType.named(name)
    for kind, name in STORAGE_TYPES.items()
    for spelling in ("{}", "{}Storage", "_{}Storage")
}


class _Storage(NamedTuple):
    block: Block
    kind: StorageType
    start: int
    nbytes: int
    value: Any  # what the pickle has for it


class _Storages:
    """The storages of one load."""

    def __init__(self) -> None:
        self.by_id: dict[int, _Storage] = {}


def dtype_of(kind: Any) -> StorageType:
    """The type of a storage class, given as what this load has for it, or as its bare name."""
    found = _TYPES.get(kind if isinstance(kind, str) else getattr(kind, "__name__", ""))
    if found is None:
        raise LoadError(f"it has a storage of the unknown type {kind!r}")
    return found


def place(data: Array | LazyArray, kind: StorageType, location: str) -> Any:
    """A storage of these bytes, on the device that the placement rules give for `location`."""
    placer = current_session().placer
    if placer.casting and placer.casting.changes(kind.dtype):
        data = placer.casting.bytes(np.asarray(data), kind.dtype)
        kind = StorageType.named(placer.casting.name)
    return _storage(placer.block(data, "torch", location, kind.dtype), kind, 0, data.nbytes)


def _from_list(name: str, values: Any = ()) -> Any:
    """Make a storage of a list, which is how plain pickle stored one until 0.4.1."""
    kind, location = dtype_of(name.rpartition(".")[2]), "cuda:0" if ".cuda." in name else "cpu"
    return place(np.array(list(values), kind.dtype).view(np.uint8), kind, location)


for _name in _STORAGES:
    NAME_RULES.add("call", _name)(functools.partial(_from_list, _name))


def slice_of(storage: Any, offset: int, count: int) -> Any:
    block, kind, start, _, _ = _known(storage)
    return _storage(block, kind, start + offset * kind.itemsize, count * kind.itemsize)


def _storage(block: Block, kind: StorageType, start: int, nbytes: int) -> Any:
    if block.library.package != "torch":
        value = block.view(Layout.dense(kind.dtype, (nbytes // kind.itemsize,)), start)
        value = LazyStorage(value.record, kind.name) if isinstance(value, LazyArray) else value
    else:
        torch = import_torch()
        untyped = block.handle if nbytes == block.nbytes else block.handle[start : start + nbytes]
        dtype = getattr(torch, kind.name)
        value = torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
    made = current_session().local(_Storages).by_id
    made[id(value)] = _Storage(block, kind, start, nbytes, value)
    return value


@TYPE_RULES.add("reduce", dotted_name(LazyStorage))
def reduce_lazy_storage(storage: LazyStorage) -> Any:
    if storage.kind.startswith("q"):
        raise SaveError(f"only torch can write a storage of {storage.kind} here; convert it to .pt")
    return Name("torch", "Tensor.storage"), (storage.record,)


def _known(storage: Any) -> _Storage:
    found: _Storage | None = current_session().local(_Storages).by_id.get(id(storage))
    if found is not None:
        return found
    if not isinstance(
        storage,
        (imported("torch", "TypedStorage") or (), imported("torch", "UntypedStorage") or ()),
    ):
        raise ValueError(f"expected a storage, not a {type(storage).__name__}")
    untyped = getattr(storage, "_untyped_storage", storage)  # `untyped()` warns
    name = str(getattr(storage, "dtype", "uint8")).removeprefix("torch.")
    block = Block(TORCH, untyped, str(untyped.device), untyped.nbytes())
    return _Storage(block, StorageType.named(name), 0, block.nbytes, storage)  # in a file of ours


@NAME_RULES.add("use", "torch.storage._load_from_bytes")
def load_from_bytes(payload: Any) -> Any:
    """Load a plain-pickled storage. Pickle repeats it for each view, so equal bytes are one."""
    session = current_session()
    payload, loaded = raw_bytes(session, payload), session.local(detect.SeenBlobs)
    if payload not in loaded:
        loaded[payload], _ = detect.read(Source.of(as_saved(payload)), session)
    return loaded[payload]


def _call(module: str, qualname: str, *args: Any) -> Any:
    """Call a function of torch's as the file might have, and so under the same checks."""
    session = current_session()
    return session.call(session.names.find(module, qualname), args)


def _view(storage: Any, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> Any:
    block, kind, start, _, _ = _known(storage)
    size = itemsize(dtype := dtype or kind.dtype)
    layout = Layout(dtype, tuple(shape), tuple(size * stride for stride in strides))
    return block.view(layout, 0 if 0 in layout.shape else start + size * offset)


def _flagged(tensor: Any, requires_grad: bool, flags: dict[str, bool] | None) -> Any:
    for flag, function in ("conj", "conj"), ("neg", "_neg_view"):
        tensor = _call("torch", function, tensor) if flags and flags.get(flag) else tensor
    return _call("torch", "Tensor.requires_grad_", tensor, True) if requires_grad else tensor


@NAME_RULES.add("use", "torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
def rebuild_tensor(
    storage: Any,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: bool = False,
    hooks: Any = None,
    flags: Any = None,
) -> Any:
    return _flagged(_view(storage, offset, shape, strides), requires_grad, flags)


@NAME_RULES.add("use", "torch._utils._rebuild_tensor_v3")
def rebuild_tensor_with_dtype(*args: Any) -> Any:
    storage, offset, shape, strides, requires_grad, _, dtype, *flags = args
    name = dtype.__qualname__ if is_stub(dtype) else str(dtype).removeprefix("torch.")
    tensor = _view(storage, offset, shape, strides, name)
    return _flagged(tensor, requires_grad, flags[0] if flags else None)


@NAME_RULES.add("use", "torch._utils._rebuild_qtensor")
def rebuild_quantized(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    if _known(storage).kind.name in ("quint4x2", "quint2x4"):  # no integer type holds these
        session = current_session()
        rebuild = session.names.original("torch._utils", "_rebuild_qtensor")
        return rebuild(storage, offset, shape, strides, *rest)
    integers, (_, *parameters) = _view(storage, offset, shape, strides), rest[0]
    if len(parameters) == 2:
        return _call("torch", "_make_per_tensor_quantized_tensor", integers, *parameters)
    scales, zeros, axis = parameters
    if type(scales) is list:
        session = current_session()
        scales, zeros = (
            session.placer.array(np.array(row), "torch", "cpu") for row in (scales, zeros)
        )
    return _call("torch", "_make_per_channel_quantized_tensor", integers, scales, zeros, axis)


@NAME_RULES.add("use", "torch._utils._rebuild_sparse_tensor")
def rebuild_sparse(layout: Any, data: tuple[Any, ...]) -> Any:
    """Make a sparse tensor and check its indices, which torch's own leaves to `torch.load`."""
    session = current_session()
    if not session.names.can_import("torch"):
        return session.names.original("torch._utils", "_rebuild_sparse_tensor")(layout, data)
    torch = import_torch()
    if not session.placer.placement.fits(str(data[0].device), TORCH, SPARSE):
        data = tuple(part.cpu() if torch.is_tensor(part) else part for part in data)
    checked = data[0].is_cpu or not session.runs_code
    if layout is torch.sparse_coo:
        coalesced = data[3] if len(data) > 3 else None
        return torch.sparse_coo_tensor(*data[:3], check_invariants=checked, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(*data, layout=layout, check_invariants=checked)


@NAME_RULES.add("use", "torch._utils._rebuild_parameter_with_state")
def rebuild_parameter(data: Any, requires_grad: bool, hooks: Any, state: Any) -> Any:
    return _with_attributes(_call("torch.nn", "Parameter", data, requires_grad), state)


@NAME_RULES.add("use", "torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
def rebuild_subclass(function: Any, cls: Any, args: tuple[Any, ...], state: Any) -> Any:
    session = current_session()
    is_sharded = re.fullmatch(_SHARDED, dotted_name(cls))
    if is_sharded and (whole := ours(_WHOLE_TENSOR)(args, state, session)) is not None:
        requires_grad = args[7]
        if type(state[0]) is dict and state[0].get("_is_param"):
            return _call("torch.nn", "Parameter", whole, requires_grad)
        return _flagged(whole, requires_grad, None)
    if isinstance(cls, type) and cls.__module__.startswith("xformers.") and cls in REPLACED_NAMES:
        return _with_attributes(object.__new__(cls), state)  # a mask's plain form is no tensor
    tensor = session.call(function, tuple(args))
    if session.is_lazy:
        rebuild = make_stub("torch._tensor", "_rebuild_from_type_v2")
        return rebuild(make_stub("_operator", "getitem"), cls, ((tensor,), 0), state)
    if is_stub(cls) or is_stub(tensor) or not session.names.can_import("torch"):
        return tensor
    tensor = tensor if type(tensor) is cls else _call("torch", "Tensor.as_subclass", tensor, cls)
    if cls.__setstate__ is import_torch().Tensor.__setstate__:
        return _with_attributes(tensor, state)
    session.set_state(tensor, state)
    return tensor


def _with_attributes(tensor: Any, state: Any) -> Any:
    for part in state if isinstance(state, tuple) else (state,):
        for name, value in (part or {}).items():
            if isinstance(tensor, Missing):
                vars(tensor).setdefault(EFFECTS, []).append(set_attribute(tensor, name, value))
            elif not isinstance(tensor, np.ndarray | LazyArray):
                (setattr if current_session().runs_code else set_attribute)(tensor, name, value)
    return tensor


@NAME_RULES.add("use", "torch._utils._rebuild_device_tensor_from_cpu_tensor")
def rebuild_from_cpu(tensor: Any, dtype: Any, device: Any, requires_grad: bool) -> Any:
    """Load a tensor from XLA, or another device that has no storages, to the CPU."""
    session = current_session()
    if type(tensor) is np.ndarray:
        tensor = session.placer.array(tensor, "torch", "cpu")
    return _flagged(
        tensor.to(dtype) if session.names.can_import("torch") else tensor, requires_grad, None
    )


NAME_RULES.add(
    "use", "torch._utils._rebuild_device_tensor_from_numpy", "torch._utils._rebuild_xla_tensor"
)(rebuild_from_cpu)


@TYPE_RULES.add("repair", *_TENSORS)
@TYPE_RULES.add("check_state", *_TENSORS)
def repair_tensor(tensor: Any, state: Any) -> Any:
    """Make a tensor of its state, which until 0.3 was how it got its storage."""
    if type(state) is tuple and len(state) == 4:
        return ReplaceWith(_view(*state))
    return state


class _Values(Placeholder):
    """Gives just the array, in place of `Parameter` and its like where torch is absent.

    Files of 0.1.0 may name this class, so it stays here.
    """

    def finish(self, state: tuple[Any, ...]) -> Any:
        return state[0]

    def __new__(cls, data: Any = None, *flags: Any) -> Any:
        return super().__new__(cls) if data is None else data


_WRAPPERS = (
    *("torch.nn.Parameter", "torch.nn.parameter.Parameter", "torch.autograd.variable.Variable"),
    *("torch._utils._rebuild_parameter", "torch.Tensor.requires_grad_", "torch.Tensor.as_subclass"),
)
_MOVED = {
    "torch.storage._UntypedStorage": ("torch.storage", "UntypedStorage"),
    "torch.nn.modules.linear._LinearWithBias": ("torch.nn.modules.linear", "Linear"),
    "torch.tensor.Tensor": ("torch", "Tensor"),
}


def resolve(module: str, qualname: str) -> Any:
    session, name = current_session(), f"{module}.{qualname}"
    if moved := _MOVED.get(name) or (module == "torch.tensor" and ("torch._tensor", qualname)):
        return session.names.find(*moved)
    if session.is_lazy:
        return NotImplemented
    if module == "torch.nn.parallel.distributed" and qualname.startswith("_"):
        return make_stub(module, qualname)  # a part of a DDP wrapper, which is left behind
    if not session.names.can_import("torch"):
        session.names.note_missing("torch")
        is_wrapper = (
            name in _WRAPPERS
        )  # each gets a class of its own, to be saved again by its name
        return type(qualname, (_Values,), {}) if is_wrapper else NotImplemented
    is_cuda_type = name in _OLD_TENSORS and module != "torch"
    if is_cuda_type and is_host(session.placer.follow("cuda", "torch")):
        return session.names.find("torch", qualname)
    return NotImplemented


def _mapped(function: Any, array: Any) -> Any:
    return array.mapped(function) if isinstance(array, LazyArray) else function(array)


NAME_RULES.add("check_call", "torch.storage.UntypedStorage", *_TENSORS, *_STORAGES)(
    lambda *args: all(type(arg) is list for arg in args)  # a number would be a size to allocate
)
NAME_RULES.add("fallback", "torch.conj")(lambda array: _mapped(np.conjugate, array))
NAME_RULES.add("fallback", "torch._neg_view")(lambda array: _mapped(np.negative, array))
NAME_RULES.add("check_call", "torch.conj", "torch._neg_view")(lambda *args: len(args) == 1)


# The device that a plain-pickled storage was on, which its bytes name as its *location*.

_NOTE = rb"\0gpupickle: saved from ([a-z]+:\d+)\Z"  # torch ignores what follows the data


def for_the_host(payload: bytes, device: str) -> bytes:
    """Rewrite a storage so that torch loads it to the CPU, and note its device at the end."""
    return (
        payload.replace(_text(device), _text("cpu"), 1)
        + b"\0gpupickle: saved from "
        + normalize(device).encode()
    )


def as_saved(payload: bytes) -> bytes:
    """Undo `for_the_host`, if that was done."""
    note = re.search(_NOTE, payload[-64:])
    return payload.replace(_text("cpu"), _text(note[1].decode()), 1) if note else payload


def _text(value: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(value)) + value.encode()
