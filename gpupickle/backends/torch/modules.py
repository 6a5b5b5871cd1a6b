"""Modules and optimizers whose state depends on a device."""

import inspect
from collections import OrderedDict
from typing import Any

from gpupickle.arrays.library import ACCELERATORS, kind_of
from gpupickle.arrays.record import ONLY_JOINS
from gpupickle.backends.torch.records import record_of
from gpupickle.backends.torch.storage import import_torch
from gpupickle.errors import SaveError
from gpupickle.objects.recipes import Call, DeviceValue, Name, first, prepared
from gpupickle.objects.stubs import ARGS, is_optimizer_state
from gpupickle.registry import NAME_RULES, TYPE_RULES, Path, ReplaceWith, State
from gpupickle.unpickling.follow import set_field
from gpupickle.unpickling.session import current_session

_DATA_PARALLEL = "torch.nn.parallel.data_parallel.DataParallel"
_DISTRIBUTED = "torch.nn.parallel.distributed.DistributedDataParallel"
_FULL_GPUS = ("cuda", "xpu")  # MPS has neither device ids nor graphs to capture
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"


@TYPE_RULES.add("inner", _DATA_PARALLEL, _DISTRIBUTED)
def parallel_module(wrapper: Any) -> Any:
    return vars(wrapper)["_modules"]["module"]


@TYPE_RULES.add("inner", _COMPILED)
def compiled_module(wrapper: Any) -> Any:
    attributes = vars(wrapper)  # a stub may have only the arguments of its constructor
    return attributes["_modules"]["_orig_mod"] if "_modules" in attributes else attributes[ARGS][0]


@TYPE_RULES.add("device_fields", _DATA_PARALLEL)
def parallel_devices(state: State) -> dict[Path, DeviceValue]:
    """Find a DataParallel's device attributes. With no ids, it just calls its module."""
    ids = state.get("device_ids")
    if (
        not ids
        or type(ids) not in (list, tuple, range)
        or not all(type(index) is int for index in ids)
    ):
        return {}
    kind = getattr(state.get("src_device_obj"), "type", "cuda")
    kind = kind if type(kind) is str and kind != "cpu" else "cuda"
    source = f"{kind}:{ids[0]}"
    output = state.get("output_device")
    return {
        ("device_ids",): DeviceValue([], "torch.device_ids", source, list(ids)),
        ("output_device",): DeviceValue(None, "torch.output_device", source, output),
        ("src_device_obj",): DeviceValue(None, "torch.device", source),
    }


def _gpu_index(kind: str, index: int) -> int | None:
    target = current_session().placer.follow(f"{kind}:{index}", "torch")
    return int(target.partition(":")[2]) if kind_of(target) in _FULL_GPUS else None


@NAME_RULES.add("bind", "torch.device_ids")
def bind_device_ids(on_host: list[int], source: str, ids: list[int]) -> list[int]:
    if _gpu_index(kind_of(source), ids[0]) is None:
        return on_host
    mapped = dict.fromkeys(_gpu_index(kind_of(source), index) for index in ids)
    return [index for index in mapped if index is not None]


@NAME_RULES.add("bind", "torch.output_device")
def bind_output_device(on_host: None, source: str, index: int | None) -> int | None:
    kind, _, first_id = source.partition(":")
    if index is None or index < 0:  # -1 gathers on the CPU
        return index
    target = _gpu_index(kind, index)
    return _gpu_index(kind, int(first_id)) if target is None else target


@TYPE_RULES.add("reduce", _DISTRIBUTED)
def reduce_distributed(wrapper: Any) -> Any:
    """Save a DDP wrapper's module alone. The wrapper means nothing outside its process group."""
    return first(wrapper.module)


@TYPE_RULES.add("repair", _DISTRIBUTED)
def repair_distributed(wrapper: Any, state: Any) -> ReplaceWith:
    return ReplaceWith(state["_modules"]["module"])


@TYPE_RULES.add("device_fields", "torch.optim.optimizer.Optimizer")
def capturable_fields(state: State) -> dict[Path, DeviceValue]:
    """Find each ``capturable=True``, which makes `step` fail on the CPU."""
    groups = state["param_groups"] if is_optimizer_state(state) else []
    places: dict[Path, Any] = {("param_groups", n): group for n, group in enumerate(groups)}
    if groups and type(state.get("defaults")) is dict:
        places["defaults",] = {**state["defaults"], "params": groups[0]["params"]}
    return {
        (*path, "capturable"): DeviceValue(False, "torch.capturable", _device_of(group["params"]))
        for path, group in places.items()
        if group.get("capturable") is True
    }


def _device_of(params: list[Any]) -> str:
    """The GPU of some parameters. Once they have been moved or made stubs, it is the first."""
    device = str(getattr(params[0], "device", "")) if params else ""
    return device if kind_of(device) in ACCELERATORS else "cuda"


@NAME_RULES.add("bind", "torch.capturable")
def bind_capturable(on_host: bool, device: str, extra: None) -> bool:
    return kind_of(current_session().placer.follow(device, "torch")) in _FULL_GPUS


@TYPE_RULES.add("device_fields", "torch.amp.autocast_mode.autocast")
def autocast_fields(state: State) -> dict[Path, DeviceValue]:
    """Keep a GPU's `autocast` for that GPU. If it followed the arrays, the CPU would use half.

    One is saved with each function that it decorates, when that is stored by value.
    """
    if (kind := state.get("device")) not in _FULL_GPUS:
        return {}
    return {("device",): DeviceValue(kind, "torch.autocast", kind)}


def follow_capturable(state: State) -> None:
    """Give an optimizer's ``state_dict()`` the rule of the optimizer itself."""
    for path, value in capturable_fields(state).items():
        set_field(state, path, current_session().placer.bind(value))


@TYPE_RULES.add("edit_state", "torch.nn.modules.rnn.RNNBase")
def edit_rnn(rnn: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Keep cuDNN's flat weights in one buffer, or it would copy them there at every call.

    They lie side by side without overlapping, so it takes a record of the whole to join them.
    """
    torch = import_torch()
    weights = [w for w in state.get("_flat_weights", ()) if type(w) is torch.nn.Parameter]
    storages = {weight.untyped_storage()._cdata for weight in weights}
    if len(weights) < 2 or len(storages) > 1 or weights[0].is_meta:
        return state
    storage = weights[0].untyped_storage()
    if storage.nbytes() <= 2 * sum(weight.nbytes for weight in weights):
        whole = record_of(weights[0].detach().new_empty(0).set_(storage))._replace(array=ONLY_JOINS)
        state["_flat_weights_names"] = first(state["_flat_weights_names"], whole)
    return state


@TYPE_RULES.add("edit_state", "torch.nn.modules.batchnorm.SyncBatchNorm")
def drop_process_group(norm: Any, state: State) -> State:
    """Save a layer for the default group. A group of its own means nothing to another process."""
    return {**state, "process_group": None}


@TYPE_RULES.add("reduce", "torch.export.exported_program.ExportedProgram")
def refuse_exported(program: Any) -> Any:
    raise SaveError(
        "an ExportedProgram does not survive pickling. Save it with torch.export.save, "
        "or dump the model that it was exported from"
    )


# Modules that torch refuses to pickle, or pickles so that they no longer run.

_MODULE = "torch.nn.modules.module.Module"
_QUANTIZED_CONV = "torch.ao.nn.quantized.modules.conv._ConvNd"
_NEW = Name("copyreg", "_reconstructor")
_ADD_CLASS = Name("torch.nn.utils.parametrize", "_inject_new_class")
_ADD_PROPERTY = Name("torch.nn.utils.parametrize", "_inject_property")
_HOOKS = "_load_state_dict_pre_hooks"


@TYPE_RULES.add("reduce", _MODULE)
def reduce_parametrized(module: Any) -> Any:
    """Save a parametrized module as its own class, of which torch then makes the subclass anew."""
    cls = type(module)
    if cls.__module__ != _ADD_CLASS.module or not cls.__name__.startswith("Parametrized"):
        return NotImplemented
    bare = _NEW(cls.__base__, object, None)
    properties = (_ADD_PROPERTY(bare, name) for name in module.parametrizations)
    state = super(cls, module).__getstate__()
    if type(state) is dict and state.get(_HOOKS):
        state[_HOOKS] = OrderedDict((key, _by_name(hook)) for key, hook in state[_HOOKS].items())
    return *prepared(bare, _ADD_CLASS(bare), *properties).reduced, state


def _by_name(hook: Any) -> Any:
    """Have torch make `weight_norm`'s hook anew. Stored as code, it would need the same Python."""
    if getattr(getattr(hook, "hook", None), "__name__", "") != "_weight_norm_compat_hook":
        return hook
    name = inspect.getclosurevars(hook.hook).nonlocals["name"]
    donor = Name("torch.nn", "ParameterDict")({name: Name("torch", "ones")(1, 1)})
    donor = Name("torch.nn.utils.parametrizations", "weight_norm")(donor, name)
    hooks = Name("collections", "OrderedDict.values")(Call(getattr, donor, _HOOKS))
    return Call(next, Call(iter, hooks))


@TYPE_RULES.add("reduce", _QUANTIZED_CONV)
def reduce_quantized(conv: Any) -> Any:
    """Save a quantized convolution with the call of `Module.__init__` that its own pickle lacks."""
    bare = _NEW(type(conv), object, None)
    return *prepared(bare, Name("torch.nn", "Module.__init__")(bare)).reduced, conv.__getstate__()


@TYPE_RULES.add("after_load", _QUANTIZED_CONV)
def complete_quantized(conv: Any) -> None:
    """Give one from any other pickle the attributes that every module needs."""
    for name, value in vars(import_torch().nn.Module()).items():
        vars(conv).setdefault(name, value)
