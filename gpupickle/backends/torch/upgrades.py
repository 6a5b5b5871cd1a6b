"""Give the modules and optimizers of older torches what today's expects of them."""

from typing import Any

from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.objects.recipes import Bound
from gpupickle.objects.stand_ins import is_stand_in
from gpupickle.registry import REPAIRS
from gpupickle.unpickling.session import current_session

# Where torch is at hand its constructors say the same and more. These also serve `convert`.
_ADDED: dict[str, dict[str, Any]] = {
    "AvgPool": {"divisor_override": None},
    "BatchNorm": {"track_running_stats": True},
    "CrossEntropyLoss": {"label_smoothing": 0.0},
    "GELU": {"approximate": "none"},
    "MultiheadAttention": {"batch_first": False},
    "Transformer": {"norm_first": False},
}


@REPAIRS.add("torch._parameters")
def repair_module(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    cls = type(module)
    stock = [base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch.nn.")]
    added = {} if is_stand_in(module) else stored_defaults(cls, "torch.nn")
    for prefix, attributes in _ADDED.items():
        added.update(attributes if stock and stock[0].startswith(prefix) else {})
    if "size_average" in state and stock:
        added["reduction"] = _reduction(state["size_average"], state.get("reduce", True))
    if "Upsample" in stock and "linear" in state.get("mode", ""):
        added["align_corners"] = True  # which was the only way, until the option came
    if "_padding_repeated_twice" in state:
        added["_reversed_padding_repeated_twice"] = [
            n for n in state["padding"][::-1] for _ in "ab"
        ]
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


@REPAIRS.add("torch._all_weights")
def repair_rnn(rnn: Any, state: dict[str, Any]) -> dict[str, Any]:
    names = [name for layer in state["_all_weights"] for name in layer]
    if "_flat_weights_names" in state or not all(type(name) is str for name in names):
        return state
    weights = [state["_parameters"].get(name, state.get(name)) for name in names]
    return {**state, "_flat_weights_names": names, "_flat_weights": weights}


@REPAIRS.add("torch.param_groups")
def repair_optimizer(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    session = current_session()
    if "state" not in state or session.machine.placed:
        return state
    state = {"defaults": {}, **state}
    for options in (*state["param_groups"], state["defaults"]):
        if options.get("capturable") is True and (session.policy.inert or session.has("torch")):
            options["capturable"] = session.bind(Bound(False, "torch.capturable", "cuda"))
    return state
