"""Rebuild the storages and tensors of torch's own pickles, with torch or without it.

A storage is a `TypedStorage`, or where torch is not to be had, a flat NumPy array.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.devices import is_host
from gpupickle.backends.python import set_attribute
from gpupickle.backends.torch.storage import import_torch
from gpupickle.errors import LoadError
from gpupickle.files.source import Source
from gpupickle.format.strides import Array, Layout, itemsize
from gpupickle.imports import imported
from gpupickle.loading import detect
from gpupickle.objects.stand_ins import EFFECTS, Missing, is_stand_in, stand_in
from gpupickle.registry import (
    CALLS,
    FALLBACKS,
    GUARDS,
    LIBRARIES,
    REPAIRS,
    REPLACEMENTS,
    RESOLVERS,
    Become,
)
from gpupickle.unpickling.allowed import STORAGE_TYPES, TENSOR_TYPES
from gpupickle.unpickling.loop import raw_bytes
from gpupickle.unpickling.session import Block, current_session

_INTEGERS = {"qint8": "int8", "qint32": "int32"}  # the other quantized types are made of uint8
_OLD_TENSORS = [f"{module}.{k}Tensor" for module in ("torch", "torch.cuda") for k in TENSOR_TYPES]
_MADE, _PAYLOADS = "torch storages", "torch payloads"


class StorageType(NamedTuple):
    """The elements of a storage."""

    name: str
    dtype: str  # of the elements as they are stored

    @classmethod
    def named(cls, name: str) -> "StorageType":
        return cls(name, _INTEGERS.get(name, "uint8") if name[0] == "q" else name)

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def word(self) -> int:
        """The bytes that are reversed together under the other byte order."""
        return self.itemsize // (2 if self.dtype.startswith("complex") else 1)


class _Storage(NamedTuple):
    block: Block
    kind: StorageType
    start: int
    nbytes: int
    value: Any  # what the pickle has for it


def dtype_of(kind: Any) -> StorageType:
    """The type of a storage class, given as what this load has for it, or as its bare name."""
    spelled = kind if isinstance(kind, str) else getattr(kind, "__name__", "")
    name = STORAGE_TYPES.get(spelled.removeprefix("_").removesuffix("Storage"))
    if name is None:
        raise LoadError(f"it has a storage of the unknown type {kind!r}")
    return StorageType.named(name)


def place(data: Array, kind: StorageType, location: str) -> Any:
    """A storage of these bytes, on the device that the policy gives for `location`."""
    return _storage(current_session().block(data, "torch", location), kind, 0, data.nbytes)


def _from_list(name: str, location: str, values: Any = ()) -> Any:
    """How plain pickle spelled a storage until 0.4.1."""
    kind = dtype_of(name)
    return place(np.array(list(values), kind.dtype).view(np.uint8), kind, location)


for _module, _location in ("torch", "cpu"), ("torch.cuda", "cuda:0"):
    for _name in (f"{kind}Storage" for kind in STORAGE_TYPES):
        CALLS.builtin[f"{_module}.{_name}"] = functools.partial(_from_list, _name, _location)


def slice_of(storage: Any, offset: int, count: int) -> Any:
    block, kind, start, _, _ = _known(storage)
    return _storage(block, kind, start + offset * kind.itemsize, count * kind.itemsize)


def _storage(block: Block, kind: StorageType, start: int, nbytes: int) -> Any:
    if block.library.package != "torch":
        value = block.view(Layout.dense(kind.dtype, (nbytes // kind.itemsize,)), start)
    else:
        torch = import_torch()
        untyped = block.handle if nbytes == block.nbytes else block.handle[start : start + nbytes]
        dtype = getattr(torch, kind.name)
        value = torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
    made = current_session().notes.setdefault(_MADE, {})
    made[id(value)] = _Storage(block, kind, start, nbytes, value)
    return value


def _known(storage: Any) -> _Storage:
    found: _Storage | None = current_session().notes.get(_MADE, {}).get(id(storage))
    if found is not None:
        return found
    if not isinstance(
        storage,
        (imported("torch", "TypedStorage") or (), imported("torch", "UntypedStorage") or ()),
    ):
        raise ValueError(f"expected a storage, not a {type(storage).__name__}")
    untyped = storage.untyped()
    name = str(getattr(storage, "dtype", "uint8")).removeprefix("torch.")
    block = Block(LIBRARIES.builtin["torch"], untyped, str(untyped.device), untyped.nbytes())
    return _Storage(block, StorageType.named(name), 0, block.nbytes, storage)  # in a file of ours


@REPLACEMENTS.add("torch.storage._load_from_bytes")
def load_from_bytes(payload: Any) -> Any:
    """Plain pickle repeats a storage for each of its views. Equal payloads were one storage."""
    session = current_session()
    payload, loaded = raw_bytes(session, payload), session.notes.setdefault(_PAYLOADS, {})
    if payload not in loaded:
        loaded[payload], _ = detect.read(Source.of(payload), session)
    return loaded[payload]


def _call(module: str, qualname: str, *args: Any) -> Any:
    """Call a function of torch's as the file might have, and so under the same policy."""
    session = current_session()
    return session.machine.call(session.find(module, qualname), args)


def _view(storage: Any, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> Any:
    block, kind, start, _, _ = _known(storage)
    size = itemsize(dtype := dtype or kind.dtype)
    layout = Layout(dtype, tuple(shape), tuple(size * stride for stride in strides))
    return block.view(layout, 0 if 0 in layout.shape else start + size * offset)


def _flagged(tensor: Any, requires_grad: bool, flags: dict[str, bool] | None) -> Any:
    for flag, function in ("conj", "conj"), ("neg", "_neg_view"):
        tensor = _call("torch", function, tensor) if flags and flags.get(flag) else tensor
    return _call("torch", "Tensor.requires_grad_", tensor, True) if requires_grad else tensor


@REPLACEMENTS.add("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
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


@REPLACEMENTS.add("torch._utils._rebuild_tensor_v3")
def rebuild_tensor_with_dtype(*args: Any) -> Any:
    storage, offset, shape, strides, requires_grad, _, dtype, *flags = args
    name = dtype.__qualname__ if is_stand_in(dtype) else str(dtype).removeprefix("torch.")
    tensor = _view(storage, offset, shape, strides, name)
    return _flagged(tensor, requires_grad, flags[0] if flags else None)


@REPLACEMENTS.add("torch._utils._rebuild_qtensor")
def rebuild_quantized(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    if _known(storage).kind.name in ("quint4x2", "quint2x4"):  # no integer type spells these
        session = current_session()
        rebuild = session.original("torch._utils", "_rebuild_qtensor")
        return rebuild(storage, offset, shape, strides, *rest)
    integers, (_, *parameters) = _view(storage, offset, shape, strides), rest[0]
    if len(parameters) == 2:
        return _call("torch", "_make_per_tensor_quantized_tensor", integers, *parameters)
    scales, zeros, axis = parameters
    if type(scales) is list:
        session = current_session()
        scales, zeros = (session.array(np.array(row), "torch", "cpu") for row in (scales, zeros))
    return _call("torch", "_make_per_channel_quantized_tensor", integers, scales, zeros, axis)


@REPLACEMENTS.add("torch._utils._rebuild_sparse_tensor")
def rebuild_sparse(layout: Any, data: tuple[Any, ...]) -> Any:
    """torch's own function leaves the indices to be checked by a `torch.load` around it."""
    session = current_session()
    if not session.has("torch"):
        return session.original("torch._utils", "_rebuild_sparse_tensor")(layout, data)
    torch, checked = import_torch(), data[0].is_cpu or not session.runs_code
    if layout is torch.sparse_coo:
        coalesced = data[3] if len(data) > 3 else None
        return torch.sparse_coo_tensor(*data[:3], check_invariants=checked, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(*data, layout=layout, check_invariants=checked)


@REPLACEMENTS.add("torch._utils._rebuild_parameter_with_state")
def rebuild_parameter(data: Any, requires_grad: bool, hooks: Any, state: Any) -> Any:
    return _with_attributes(_call("torch.nn", "Parameter", data, requires_grad), state)


@REPLACEMENTS.add("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
def rebuild_subclass(function: Any, cls: Any, args: tuple[Any, ...], state: Any) -> Any:
    session = current_session()
    tensor = session.machine.call(function, tuple(args))
    if session.policy.inert:
        rebuild = stand_in("torch._tensor", "_rebuild_from_type_v2")
        return rebuild(stand_in("_operator", "getitem"), cls, ((tensor,), 0), state)
    if is_stand_in(cls) or is_stand_in(tensor) or not session.has("torch"):
        return tensor
    tensor = tensor if type(tensor) is cls else _call("torch", "Tensor.as_subclass", tensor, cls)
    if cls.__setstate__ is import_torch().Tensor.__setstate__:
        return _with_attributes(tensor, state)
    session.machine.set_state(tensor, state)
    return tensor


def _with_attributes(tensor: Any, state: Any) -> Any:
    for part in state if isinstance(state, tuple) else (state,):
        for name, value in (part or {}).items():
            if isinstance(tensor, Missing):
                vars(tensor).setdefault(EFFECTS, []).append(set_attribute(tensor, name, value))
            elif not isinstance(tensor, np.ndarray):
                (setattr if current_session().runs_code else set_attribute)(tensor, name, value)
    return tensor


@REPLACEMENTS.add("torch._utils._rebuild_device_tensor_from_cpu_tensor")
def rebuild_from_cpu(tensor: Any, dtype: Any, device: Any, requires_grad: bool) -> Any:
    """The spelling for XLA and other devices that have no storages. We place nothing on those."""
    session = current_session()
    if isinstance(tensor, np.ndarray) and type(tensor) is np.ndarray:
        tensor = session.array(tensor, "torch", "cpu")
    return _flagged(tensor.to(dtype) if session.has("torch") else tensor, requires_grad, None)


REPLACEMENTS.add(
    "torch._utils._rebuild_device_tensor_from_numpy", "torch._utils._rebuild_xla_tensor"
)(rebuild_from_cpu)


@REPAIRS.add("torch.Tensor", "torch.autograd.variable.Variable", *_OLD_TENSORS)
def repair_tensor(tensor: Any, state: Any) -> Any:
    """Until 0.3 a tensor was made empty, and was then given a storage as its state."""
    if type(state) is tuple and len(state) == 4:
        return Become(_view(*state))
    return state


class _Values:
    """What is called in place of `Parameter` and its like without torch. It gives the array."""

    def __new__(cls, data: Any = None, *flags: Any) -> Any:
        return super().__new__(cls) if data is None else data


@REPAIRS.add(f"{__name__}._Values")
def repair_values(values: _Values, state: tuple[Any, ...]) -> Become:
    return Become(state[0])


_WRAPPERS = (
    *("torch.nn.Parameter", "torch.nn.parameter.Parameter", "torch.autograd.variable.Variable"),
    *("torch._utils._rebuild_parameter", "torch.Tensor.requires_grad_", "torch.Tensor.as_subclass"),
)
_MOVED = {
    "torch.storage._UntypedStorage": ("torch.storage", "UntypedStorage"),
    "torch.nn.modules.linear._LinearWithBias": ("torch.nn.modules.linear", "Linear"),
    "torch.tensor.Tensor": ("torch", "Tensor"),
}


@RESOLVERS.add("torch")
def resolve(module: str, qualname: str) -> Any:
    session, name = current_session(), f"{module}.{qualname}"
    if moved := _MOVED.get(name) or (module == "torch.tensor" and ("torch._tensor", qualname)):
        return session.find(*moved)
    if session.policy.inert:
        return NotImplemented
    if module == "torch.nn.parallel.distributed" and qualname.startswith("_"):
        return stand_in(module, qualname)  # a part of a DDP wrapper, which is left behind
    if not session.has("torch"):
        session.lacking.setdefault("torch", "")
        return _Values if name in _WRAPPERS else NotImplemented
    is_cuda_type = name in _OLD_TENSORS and module != "torch"
    if is_cuda_type and is_host(session.follow("cuda", "torch")):
        return session.find("torch", qualname)
    return NotImplemented


_CONSTRUCTORS = ("torch.Tensor", "torch.autograd.variable.Variable", "torch.storage.UntypedStorage")
GUARDS.add(*_CONSTRUCTORS, *_OLD_TENSORS, *(name for name in CALLS.builtin if "Storage" in name))(
    lambda *args: all(type(arg) is list for arg in args)  # a number would be a size to allocate
)
FALLBACKS.builtin.update({"torch.conj": np.conjugate, "torch._neg_view": np.negative})
GUARDS.add("torch.conj", "torch._neg_view")(lambda *args: len(args) == 1)
