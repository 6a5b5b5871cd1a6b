"""Name, read and write the tensors in modules, live or made of stand-ins."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.backends.torch.storage import import_torch, record_of
from gpupickle.format.strides import Array, dtype_name
from gpupickle.imports import dotted_name
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.find_arrays import parts_of
from gpupickle.objects.stand_ins import ARGS, Missing, is_stand_in
from gpupickle.registry import TYPE_RULES, Accessor, Part

_PERSISTENT = "torch_utils.persistence._reconstruct_persistent_obj"
_MOST_MODULES = 500_000


class _Computed:
    """An entry of a state dict that a hook made up, so that writing to it would do nothing."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.shape = tensor.shape


@TYPE_RULES.add("parts", "torch.nn.modules.module.Module")
def name_module(module: Any) -> Iterator[Part]:
    if _holds_stand_ins(module):
        yield from name_stored_module(module)
        return
    torch = import_torch()
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}

    def entries(name: str, value: Any) -> Iterator[Part]:
        if isinstance(value, torch.Tensor):
            yield Part(name, value if id(value) in own else _Computed(value))
        elif isinstance(value, tuple):  # as quantized layers have
            for index, item in enumerate(value):
                yield from entries(f"{name}.{index}", item)
        else:
            yield Part(name, value, not_a_weight=True)

    for name, value in module.state_dict(keep_vars=True).items():
        yield from entries(name, value)
    yield from (part for part in name_stored_module(module) if part.not_a_weight)


def _holds_stand_ins(root: Any) -> bool:
    found = {id(root): root}
    for module in (pending := [root]):  # which grows
        children = attributes_of(module).get("_modules", {}).values()
        pending += [found.setdefault(id(c), c) for c in children if id(c) not in found]
    return any(map(is_stand_in, pending))


def _state_of(module: Any) -> dict[str, Any]:
    """A module's attributes. StyleGAN's pickles pass them to a call, beside the source code."""
    state = attributes_of(module)
    return dict(state[ARGS][0]["state"]) if dotted_name(module) == _PERSISTENT else state


@TYPE_RULES.add("parts", _PERSISTENT)
def name_stored_module(root: Any) -> Iterator[Part]:
    """What `state_dict` would give, from the attributes alone; and the rest, set aside."""
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", root, ())]
    for count in itertools.count():
        if not pending:
            return
        if count > _MOST_MODULES:  # a few that share their children can have this many names
            raise ValueError(f"a module has more than {_MOST_MODULES:,} submodules")
        prefix, module, ancestors = pending.pop()
        state = _state_of(module)
        tables = [state.pop(key, None) for key in ("_parameters", "_buffers", "_modules")]
        parameters, buffers, children = (t if isinstance(t, dict) else None for t in tables)
        if parameters is None or buffers is None or children is None:
            yield from (part._replace(name=prefix + part.name) for part in parts_of(module))
            continue
        transient = state.pop("_non_persistent_buffers_set", ())
        transient = next(iter(getattr(transient, "__args__", [transient])))  # a stand-in for set
        for name, value in (*parameters.items(), *buffers.items()):
            yield Part(f"{prefix}{name}", value, not_a_weight=name in transient)
        yield from (
            Part(f"{prefix}{name}", value, not_a_weight=True) for name, value in state.items()
        )
        ancestors += (id(module),)
        pending += [
            (f"{prefix}{name}.", child, ancestors)
            for name, child in reversed(children.items())
            if child is not None and id(child) not in ancestors
        ]


@TYPE_RULES.add("parts", "torch.optim.optimizer.Optimizer")
def name_optimizer(optimizer: Any) -> Iterator[Part]:
    return (part._replace(not_a_weight=True) for part in parts_of(optimizer))


def _namer(parts: Callable[..., Iterator[Part]]) -> Callable[[Missing], Iterator[Part]]:
    return lambda stub: parts(*vars(stub).get(ARGS, ()))


@TYPE_RULES.add(
    "parts", "torch._make_per_tensor_quantized_tensor", "torch._make_per_channel_quantized_tensor"
)
@_namer
def name_quantized(integers: Any, scale: Any, zero: Any, axis: int = 0) -> Iterator[Part]:
    """Its values, as `weights` gives those of a live one."""
    shape = [-1 if number == axis else 1 for number in range(len(integers.shape))]

    def values(stored: Array) -> Any:
        factor, offset = (np.reshape(np.asarray(x, np.float32), shape) for x in (scale, zero))
        return (stored.astype(np.float32) - offset) * factor

    is_lazy = isinstance(integers, LazyArray)
    yield Part("", integers.mapped(values, "float32") if is_lazy else values(integers))


@TYPE_RULES.add("parts", "torch._utils._rebuild_sparse_tensor")
@_namer
def name_sparse(layout: Any, data: tuple[Any, ...]) -> Iterator[Part]:
    arrays = [part for part in data if isinstance(part, np.ndarray | LazyArray)]
    names = ("compressed_indices", "indices", "values")[-len(arrays) :]
    return (Part(name, array) for name, array in zip(names, arrays, strict=False))


@TYPE_RULES.add("parts", "torch._tensor._rebuild_from_type_v2")
@_namer
def name_subclass(function: Any, cls: Any, args: Any, state: Any) -> Iterator[Part]:
    yield Part("", args[0][0])
    yield Part("", state, not_a_weight=True)


def _get(tensor: Any) -> Array:
    torch = import_torch()
    tensor = tensor.detach()
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        tensor = tensor.cpu().to_dense()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ValueError(f"a {type(tensor).__name__} only wraps other tensors")
    values = record_of(tensor).to_numpy()
    values = values.conj() if tensor.is_conj() else values
    return np.negative(values) if tensor.is_neg() else values


def _assign(tensor: Any, values: Array) -> None:
    torch = import_torch()
    values = np.array(values, values.dtype.newbyteorder("="), order="C")
    host = torch.empty(values.shape, dtype=getattr(torch, dtype_name(values.dtype)), device="cpu")
    if values.size:
        host.view(-1).view(torch.uint8).copy_(torch.from_numpy(values.reshape(-1).view(np.uint8)))
    if tensor.layout is not torch.strided:
        host = host.to_sparse(layout=tensor.layout)
    with torch.no_grad():
        tensor.copy_(host.to(tensor.dtype))


def _refusal(tensor: Any) -> str | None:
    if tensor.is_meta:
        return "is on the meta device"
    return "is quantized" if tensor.is_quantized else None


TYPE_RULES.add("accessor", "torch.Tensor")(Accessor(_get, _assign, refusal=_refusal))
TYPE_RULES.add("accessor", f"{__name__}._Computed")(
    Accessor(
        get=lambda entry: _get(entry.tensor),
        refusal=lambda _: "is computed by a hook, so only load_state_dict can set it",
    )
)
