"""Give the modules and optimizers of older torches what today's expects of them."""

from typing import Any

import numpy as np

from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.objects.stubs import is_stub
from gpupickle.registry import TYPE_RULES

# Where torch is at hand its constructors say the same and more. These also serve `convert`.
_ADDED: dict[str, dict[str, Any]] = {
    "AvgPool": {"divisor_override": None},
    "BatchNorm": {"track_running_stats": True},
    "CrossEntropyLoss": {"label_smoothing": 0.0},
    "GELU": {"approximate": "none"},
    "MultiheadAttention": {"batch_first": False},
    "TransformerDecoderLayer": {"norm_first": False},
    "TransformerEncoderLayer": {"norm_first": False},
}


@TYPE_RULES.add("repair", "torch.nn.modules.module.Module")
def repair_module(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    if type(state) is not dict or "_parameters" not in state:  # a subclass's own, or a mixin's
        return state
    cls = type(module)
    stock = [base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch.nn.")]
    added = {} if is_stub(module) else stored_defaults(cls, "torch.nn")
    for prefix, attributes in _ADDED.items():
        if stock and stock[0].startswith(prefix):
            added.update(attributes)
    if "size_average" in state and stock:
        added["reduction"] = _reduction(state["size_average"], state.get("reduce", True))
    if "Upsample" in stock and "linear" in state.get("mode", ""):
        added["align_corners"] = True  # which was the only way, until the option came
    if "_padding_repeated_twice" in state:
        added["_reversed_padding_repeated_twice"] = np.repeat(state["padding"][::-1], 2).tolist()
    tables = [state.get(name) or {} for name in ("_parameters", "_buffers", "_modules")]
    if "running_mean" in tables[1] and stock:
        tables[1].setdefault("num_batches_tracked", None)
    if state.get("reduction") == "elementwise_mean":
        state = {**state, "reduction": "mean"}
    lacking = added.keys() - state.keys() - {name for table in tables for name in table}
    return (
        {**state, **{name: added[name] for name in added if name in lacking}} if lacking else state
    )


def _reduction(size_average: Any, reduce: Any) -> str:
    return "none" if reduce is False else "sum" if size_average is False else "mean"


@TYPE_RULES.add("repair", "torch.nn.modules.rnn.RNNBase")
def repair_rnn(rnn: Any, state: dict[str, Any]) -> dict[str, Any]:
    if type(state) is not dict or "_all_weights" not in state:
        return state
    names = [name for layer in state["_all_weights"] for name in layer]
    if "_flat_weights_names" in state or not all(type(name) is str for name in names):
        return state
    weights = [state["_parameters"].get(name, state.get(name)) for name in names]
    return {**state, "_flat_weights_names": names, "_flat_weights": weights}


@TYPE_RULES.add("repair", "torch.optim.optimizer.Optimizer")
def repair_optimizer(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {"defaults": {}, **state} if type(state) is dict and "param_groups" in state else state
