"""Name, read and write the tensors in modules, live or made of stubs."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import Box, LazyArray, as_lazy, is_raw, tiles
from gpupickle.backends.torch.records import record_of
from gpupickle.backends.torch.storage import import_torch
from gpupickle.errors import as_damage
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, dtype_name
from gpupickle.imports import dotted_name
from gpupickle.objects.arrays import ANY_SHAPE
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.stubs import ARGS, Missing, is_stub
from gpupickle.objects.walk import parts_of, reach
from gpupickle.registry import TYPE_RULES, Accessor, Part

_PERSISTENT = "torch_utils.persistence._reconstruct_persistent_obj"
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_SCRIPTED = "torch.jit.load"
_TRACED = [f"torch.fx.graph_module.reduce_{kind}graph_module" for kind in ("", "deploy_")]
_MOST_MODULES = 500_000
_INITIALIZERS = ("init_non_persistent_buffers", "reset_parameters")  # timm's, and torch's


class _Computed:
    """An entry of a state dict that a hook made up, so that writing to it would do nothing."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.shape = tensor.shape


class _OnMeta:
    """A module's tensor on the meta device. It has no memory, so setting it makes a new one."""

    def __init__(self, tensor: Any, models: list[Any]) -> None:
        self.tensor = tensor
        self.dtype = tensor.dtype
        self.shape = ANY_SHAPE if import_torch().nn.parameter.is_lazy(tensor) else tensor.shape
        self.places: list[tuple[Any, str]] = []  # each module that has it, and its name there
        self._models = models  # the modules that hold it, innermost first

    @property
    def is_meta(self) -> bool:
        """Whether it needs values. Weight norm and pruning make `x` of `x_…` before each call."""
        return not any(
            module._forward_pre_hooks and any(x.startswith(f"{name}_") for x in module._parameters)
            for module, name in self.places
            if name in vars(module)
        )

    def replace(self, tensor: Any) -> None:
        for module, name in self.places:
            setattr(module, name, tensor)

    def initial_values(self) -> Array:
        """What the model's own initializer gives a tensor that no checkpoint holds.

        Two runs from different fillings agree only if it sets every element, and not at random.
        """
        module, name = self.places[0]
        is_saved = name in module._parameters or (
            name in module._buffers and name not in module._non_persistent_buffers_set
        )
        for initialize in () if is_saved else _initializers(self._models):
            with contextlib.suppress(Exception):  # it may need the values of parameters
                first, second = (_initialized(module, name, initialize, x) for x in (0, 1))
                if np.array_equal(first, second):
                    return first
        return _get(self.tensor)


def _initializers(models: list[Any]) -> Iterator[Callable[[Any], Any]]:
    """The methods by which libraries fill a module that was built on the meta device."""
    own = (getattr(type(models[0]), name, None) for name in _INITIALIZERS)
    yield from filter(None, own)
    # In transformers, the nearest model does it for its modules.
    yield from [x._init_weights for x in models if hasattr(x, "initialize_weights")][:1]


def _initialized(module: Any, name: str, initialize: Callable[[Any], Any], filling: int) -> Array:
    """Run an initializer on a twin of a module, in which only the buffers have memory."""
    torch = import_torch()
    # It must not reach a weight that is real already, here or in a submodule.
    blanks = {id(x): torch.nn.Parameter(x.to("meta"), False) for x in module.parameters()}
    blanks |= {id(x): x.to("meta") for x in module.buffers()}
    twin = copy.deepcopy(module, blanks)
    for key in {name, *module._non_persistent_buffers_set}:
        if (old := getattr(module, key, None)) is not None:
            setattr(twin, key, torch.full_like(old, filling, device="cpu"))
    with torch.no_grad(), torch.device("cpu"):
        initialize(twin)
    return _get(getattr(twin, name))


def _on_meta(root: Any) -> dict[int, _OnMeta]:
    found: dict[int, _OnMeta] = {}
    torch, modules = import_torch(), dict(root.named_modules())
    for path, module in modules.items():
        for name, tensor in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                steps = path.split(".")
                models = [modules[".".join(steps[:n])] for n in range(len(steps), -1, -1)]
                entry = found.setdefault(id(tensor), _OnMeta(tensor, models))
                entry.places.append((module, name))
    return found


@TYPE_RULES.add("parts", "torch.nn.modules.module.Module", _COMPILED)
def name_module(module: Any) -> Iterator[Part]:
    if _holds_stubs(module):
        yield from name_stored_module(module)
        return
    torch = import_torch()
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    on_meta = _on_meta(module)

    def entries(name: str, value: Any) -> Iterator[Part]:
        if id(value) in on_meta:
            yield Part(name, on_meta[id(value)], replace=on_meta[id(value)].replace)
        elif isinstance(value, torch.Tensor):
            yield Part(name, value if id(value) in own else _Computed(value))
        elif isinstance(value, tuple):  # as quantized layers have
            for index, item in enumerate(value):
                yield from entries(f"{name}.{index}", item)
        else:
            yield Part(name, value, not_a_weight=True)

    for name, value in module.state_dict(keep_vars=True).items():
        yield from entries(name, value)
    for part in (part for part in name_stored_module(module) if part.not_a_weight):
        if entry := on_meta.get(id(part.value)):
            yield part._replace(value=entry, replace=entry.replace)
        elif not (on_meta and part.name.endswith("_flat_weights")):  # which an RNN keeps in step
            yield part


def _holds_stubs(root: Any) -> bool:
    modules = reach([root], lambda module: attributes_of(module).get("_modules", {}).values())
    return any(map(is_stub, modules))


def _state_of(module: Any) -> dict[str, Any]:
    """A module's attributes. Some modules are pickled as a call, which has them as arguments."""
    state, name = attributes_of(module), dotted_name(module)
    if ARGS not in state or "_modules" in state:
        return state
    first = state[ARGS][0]
    if name == _COMPILED:
        return {"_parameters": {}, "_buffers": {}, "_modules": {"_orig_mod": first}}
    if name == _PERSISTENT:  # StyleGAN's, which has the source code too
        return dict(first["state"])
    return dict(first) if name in _TRACED else state


@TYPE_RULES.add("parts", _PERSISTENT, *_TRACED)
def name_stored_module(root: Any) -> Iterator[Part]:
    """What `state_dict` would give, from the attributes alone; and the rest, set aside."""
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", root, ())]
    for count in itertools.count():
        if not pending:
            return
        if count > _MOST_MODULES:  # a few that share their children can have this many names
            raise ValueError(f"a module has more than {_MOST_MODULES:,} submodules")
        prefix, module, ancestors = pending.pop()
        if dotted_name(module) == _SCRIPTED:  # which has a rule of its own
            yield Part(prefix.removesuffix("."), module)
            continue
        state = _state_of(module)
        tables = [state.pop(key, None) for key in ("_parameters", "_buffers", "_modules")]
        parameters, buffers, children = (t if isinstance(t, dict) else None for t in tables)
        if parameters is None or buffers is None or children is None:
            yield from (part._replace(name=prefix + part.name) for part in parts_of(module))
            continue
        transient = state.pop("_non_persistent_buffers_set", ())
        transient = next(iter(getattr(transient, "__args__", [transient])))  # a stub for set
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
    stored = as_lazy(integers)
    shape = [-1 if number == axis else 1 for number in range(len(stored.shape))]

    def values_in(box: Box) -> Any:
        with as_damage("the scales of a quantized tensor are damaged"):
            factor, offset = (
                np.broadcast_to(np.reshape(np.asarray(x, np.float32), shape), stored.shape)[box]
                for x in (scale, zero)
            )
        return (np.asarray(stored.part(box), np.float32) - offset) * factor

    values = LazyArray.computed(stored.shape, np.dtype(np.float32), values_in, [stored])
    yield Part("", values if stored is integers else np.asarray(values))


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
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError("a lazy module has no values until it is first called")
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
    with torch.no_grad():
        if torch.nn.parameter.is_lazy(tensor):
            tensor.materialize(values.shape)
        if tensor.layout is not torch.strided:
            tensor.copy_(_host(values, tensor.dtype).to_sparse(layout=tensor.layout))
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            tensor.copy_(_host(values, tensor.dtype))
        else:  # in parts, so that a cast needs little memory
            for box in tiles(values.shape, 2 * PIECE // values.itemsize):
                tensor[box].copy_(_host(np.asarray(values[box]), tensor.dtype))


def _host(values: Array, dtype: Any) -> Any:
    """A tensor on the host with these values, which may share their memory."""
    torch = import_torch()
    values = np.require(values, values.dtype.newbyteorder("="), ["C", "A", "W"])
    if not values.size:
        return torch.empty(values.shape, dtype=dtype, device="cpu")
    own = dtype if is_raw(str(dtype).removeprefix("torch.")) else None
    raw = torch.from_numpy(values.reshape(-1).view(np.uint8))
    return raw.view(own or getattr(torch, dtype_name(values.dtype))).reshape(values.shape).to(dtype)


def _fill(entry: _OnMeta, values: Array) -> Any:
    torch, old = import_torch(), entry.tensor
    tensor = torch.empty(values.shape, dtype=old.dtype, device="cpu")
    _assign(tensor, values)
    if isinstance(old, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, old.requires_grad)
    vars(tensor).update(vars(old))
    return tensor


def _refusal(tensor: Any) -> str | None:
    if tensor.is_meta:
        return "is on the meta device"
    return "is quantized" if tensor.is_quantized else None


def _recast(tensor: Any, casting: Any) -> None:
    if casting.changes(str(tensor.dtype).removeprefix("torch.")):
        if not _refusal(tensor):
            casting.array(_get(tensor))  # for it to see whether the values fit
        tensor.data = tensor.data.to(getattr(import_torch(), casting.name))


TYPE_RULES.add("accessor", "torch.Tensor")(
    Accessor(_get, _assign, refusal=_refusal, recast=_recast)
)
TYPE_RULES.add("accessor", "torch.nn.parameter.UninitializedTensorMixin")(
    Accessor(_get, _assign, shape=lambda _: ANY_SHAPE, refusal=_refusal)
)
TYPE_RULES.add("accessor", f"{__name__}._OnMeta")(
    Accessor(get=_OnMeta.initial_values, remake=_fill)
)
TYPE_RULES.add("accessor", f"{__name__}._Computed")(
    Accessor(
        get=lambda entry: _get(entry.tensor),
        refusal=lambda _: "is computed by a hook, so only load_state_dict can set it",
    )
)
