"""Modules and optimizers whose state depends on a device."""

from typing import Any

from gpupickle.arrays.devices import is_host, kind_of, normalize
from gpupickle.backends.torch.storage import import_torch, record_of
from gpupickle.objects.recipes import Bound, first
from gpupickle.objects.stand_ins import ARGS
from gpupickle.registry import BINDINGS, REDUCERS, REPAIRS, STATE_EDITS, WRAPPERS, Become
from gpupickle.unpickling.session import current_session

DATA_PARALLEL = "torch.nn.parallel.data_parallel.DataParallel"
_DISTRIBUTED = "torch.nn.parallel.distributed.DistributedDataParallel"
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"


@WRAPPERS.add(DATA_PARALLEL, _DISTRIBUTED)
def parallel_module(wrapper: Any) -> Any:
    return vars(wrapper)["_modules"]["module"]


@WRAPPERS.add(_COMPILED)
def compiled_module(wrapper: Any) -> Any:
    attributes = vars(wrapper)  # a stand-in may have only the arguments of its constructor
    return attributes["_modules"]["_orig_mod"] if "_modules" in attributes else attributes[ARGS][0]


def parallel_devices(state: dict[str, Any]) -> dict[str, Bound]:
    """What a DataParallel's device attributes are to be. With no ids it calls its module."""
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
        "device_ids": Bound([], "torch.device_ids", source, list(ids)),
        "output_device": Bound(None, "torch.output_device", source, output),
        "src_device_obj": Bound(None, "torch.device", source),
    }


@STATE_EDITS.add(DATA_PARALLEL)
def edit_data_parallel(wrapper: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {**state, **parallel_devices(state)}


@REPAIRS.add(DATA_PARALLEL)
def repair_data_parallel(wrapper: Any, state: Any) -> Any:
    session = current_session()
    if session.machine.placed or not (session.policy.inert or session.has("torch")):
        return state
    return {**state, **{key: session.bind(b) for key, b in parallel_devices(state).items()}}


def _index(kind: str, index: int) -> int | None:
    target = current_session().follow(f"{kind}:{index}", "torch")
    return None if is_host(target) else int(target.partition(":")[2])


@BINDINGS.add("torch.device_ids")
def bind_device_ids(on_host: list[int], source: str, ids: list[int]) -> list[int]:
    if _index(kind_of(source), ids[0]) is None:
        return on_host
    mapped = dict.fromkeys(_index(kind_of(source), index) for index in ids)
    return [index for index in mapped if index is not None]


@BINDINGS.add("torch.output_device")
def bind_output_device(on_host: None, source: str, index: int | None) -> int | None:
    kind, _, first_id = source.partition(":")
    if index is None or index < 0:  # -1 gathers on the CPU
        return index
    target = _index(kind, index)
    return _index(kind, int(first_id)) if target is None else target


@REDUCERS.add(_DISTRIBUTED)
def reduce_distributed(wrapper: Any) -> Any:
    """A DDP wrapper means nothing outside its process group, so its module is saved alone."""
    return first(wrapper.module)


@REPAIRS.add(_DISTRIBUTED)
def repair_distributed(wrapper: Any, state: Any) -> Become:
    return Become(state["_modules"]["module"])


@STATE_EDITS.add("torch.optim.optimizer.Optimizer")
def edit_optimizer(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """`capturable=True` makes `step` fail on the CPU."""
    groups = state.get("param_groups", ())
    if not any(group.get("capturable") and group["params"] for group in groups):
        return state

    def edited(options: dict[str, Any], params: list[Any]) -> dict[str, Any]:
        if not (options.get("capturable") and params):
            return options
        device = normalize(str(params[0].device))
        return {**options, "capturable": Bound(False, "torch.capturable", device)}

    state["param_groups"] = [edited(group, group["params"]) for group in groups]
    state["defaults"] = edited(state.get("defaults", {}), groups[0]["params"])
    return state


@BINDINGS.add("torch.capturable")
def bind_capturable(on_host: bool, device: str, extra: None) -> bool:
    return not is_host(current_session().follow(device, "torch"))


@STATE_EDITS.add("torch.nn.modules.rnn.RNNBase")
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
        whole = record_of(weights[0].detach().new_empty(0).set_(storage))._replace(array=None)
        state["_flat_weights_names"] = first(state["_flat_weights_names"], whole)
    return state
