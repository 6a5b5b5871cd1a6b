"""Lasagne's layers, and nolearn's `NeuralNet`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.backends.theano.graphs import deeply, discard, is_usable, upgrade_nodes
from gpupickle.errors import warn
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.stubs import ARGS, ENTRIES, Missing, is_packed, is_stub
from gpupickle.objects.walk import met_and_finished, parts_of
from gpupickle.registry import TYPE_RULES, Part, StateHooks
from gpupickle.unpickling.session import current_session

_NET = "nolearn.lasagne.base.NeuralNet"
_COMPILED = ("train_iter_", "eval_iter_", "predict_iter_", "_get_output_fn_cache")
_BUFFERS = "_optimizer_buffers"


def _buffers(net: Any) -> list[Any]:
    """The momentum and random states, which exist only as inputs of the training function."""
    weights = set(net.get_all_params())
    inputs = net.train_iter_.maker.inputs
    return [i.variable for i in inputs if i.update is not None and i.variable not in weights]


def get_state(net: Any, getstate: Callable[[Any], Any]) -> Any:
    state = {key: value for key, value in getstate(net).items() if key not in _COMPILED}
    if state.get("_initialized"):
        state[_BUFFERS] = [variable.get_value() for variable in _buffers(net)]
    return state


def set_state(net: Any, state: Any, setstate: Callable[[Any, Any], None]) -> None:
    """Restore a net and compile it. nolearn's own `__setstate__` would draw new weights."""
    setstate(net, {**state, "_initialized": True})
    values = vars(net).pop(_BUFFERS, None)
    net._initialized = False
    if values is None:
        return
    _compile(net)
    buffers = _buffers(net)
    if [b.get_value(borrow=True).shape for b in buffers] != [value.shape for value in values]:
        warn("this net's update rule has changed since it was saved, so its momentum starts anew")
        return
    for variable, value in zip(buffers, values, strict=True):
        variable.set_value(value)


TYPE_RULES.add("state_hooks", _NET)(StateHooks(get_state, set_state))


def _compile(net: Any) -> None:
    for layer in net.layers_.values():  # or each load would add one more set of random states
        if hasattr(layer, "_srng"):
            layer._srng.state_updates = []
    deeply(net.initialize)


@TYPE_RULES.add("repair", _NET)
def repair_net(net: Any, state: dict[str, Any]) -> dict[str, Any]:
    session = current_session()
    if is_stub(net) or is_packed(state) or _BUFFERS in state or not is_usable(session):
        return state
    state = {**stored_defaults(type(net), "nolearn"), **state}
    for name in "scores_train", "scores_valid", "on_batch_finished", "on_training_started":
        state[name] = state.get(name) or []
    if "_output_layer" not in state or "_output_layers" in state:
        return state
    # Without the list that 0.6.1 has in its place, `initialize` would draw new weights.
    state["_output_layers"] = [state.pop("_output_layer")]
    for name in _COMPILED:
        discard(state.pop(name, None))

    def compile_it() -> None:
        upgrade_nodes()
        net._initialized = False
        _compile(net)

    session.later(compile_it)
    return {**state, "_initialized": True}


@TYPE_RULES.add(
    "repair",
    "nolearn.lasagne.base.TrainSplit",
    "nolearn.lasagne.base.BatchIterator",
    "lasagne.layers.base.Layer",
)
def repair_part(part: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {
        **stored_defaults(type(part), "nolearn"),
        **stored_defaults(type(part), "lasagne"),
        **state,
    }


def _parameters(layers: Iterable[tuple[str, Any]]) -> Iterator[Part]:
    for label, layer in layers:
        state = attributes_of(layer)
        attributes = {id(value): name for name, value in state.items()}
        for number, variable in enumerate(state.get("params") or ()):
            own = str(attributes_of(variable).get("name") or number).rpartition(".")[2]
            yield Part(f"{label}.{attributes.get(id(variable), own)}", variable)
        yield Part(f"layers.{label}", layer, not_a_weight=True, named=True)


def _inputs_first(last: Any) -> list[Any]:
    """The layers in the order of `get_all_layers`."""
    return met_and_finished([last], _inputs_of)[1]


def _inputs_of(layer: Any) -> list[Any]:
    state = attributes_of(layer)
    inputs = state.get("input_layers") or [state.get("input_layer")]
    return [each for each in inputs if each is not None]


@TYPE_RULES.add("parts", "lasagne.layers.base.Layer")
def name_layer(last: Any) -> Iterator[Part]:
    """The parameters of a layer and of those before it, by layer name or else by position."""
    is_layer = isinstance(attributes_of(last).get("params"), dict)
    if is_layer:
        layers = enumerate(_inputs_first(last))
        yield from _parameters(
            (attributes_of(each).get("name") or str(n), each) for n, each in layers
        )
    yield from (part._replace(not_a_weight=is_layer) for part in parts_of(last))


@TYPE_RULES.add("parts", _NET)
def name_net(net: Any) -> Iterator[Part]:
    layers = attributes_of(net).get("layers_") or {}
    if isinstance(layers, Missing):
        layers = vars(layers).get(ENTRIES) or dict(*vars(layers).get(ARGS, ()))
    is_net = isinstance(layers, dict)
    if is_net:
        yield from _parameters(dict.items(layers))
    yield Part(_BUFFERS, None, not_a_weight=True)  # which only its stored state has
    yield from (part._replace(not_a_weight=is_net) for part in parts_of(net))
