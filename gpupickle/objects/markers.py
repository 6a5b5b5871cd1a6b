"""Tell from its state which library's class a stand-in's class derives from.

A stand-in has no bases to ask. A live object has, and is never judged by its attributes.
"""

import functools
from collections.abc import Callable
from typing import Any

from gpupickle.objects.stand_ins import Missing
from gpupickle.registry import State, TypeRule, rule_for


def _is_module(state: State) -> bool:
    return all(isinstance(state.get(key), dict) for key in ("_parameters", "_buffers", "_modules"))


def is_optimizer_state(state: State) -> bool:
    """Whether these are the attributes of a torch optimizer, or its ``state_dict()``."""
    groups = state.get("param_groups")
    return (
        type(groups) is list
        and "state" in state
        and all(type(group) is dict and type(group.get("params")) is list for group in groups)
    )


def _is_link(state: State) -> bool:
    kinds = (list, set, Missing)  # a lazy load has only a stand-in for a set
    return all(isinstance(state.get(key), kinds) for key in ("_params", "_persistent"))


def _is_layer(state: State) -> bool:
    has_input = "input_layer" in state or "input_layers" in state
    return has_input and isinstance(state.get("params"), dict)


def is_packed(state: Any) -> bool:
    """Whether this is the device-free state of a `PortableNet`."""
    return type(state) is dict and state.keys() >= {"portable_net", "version", "params"}


_BASES: dict[str, Callable[[State], bool]] = {
    "gpupickle.mixin.PortableNet": is_packed,
    "torch.nn.modules.rnn.RNNBase": lambda state: "_all_weights" in state and _is_module(state),
    "torch.nn.modules.module.Module": _is_module,
    "torch.optim.optimizer.Optimizer": is_optimizer_state,
    "skorch.net.NeuralNet": lambda state: (
        "cuda_dependent_attributes_" in state or "__cuda_dependent_attributes__" in state
    ),
    "chainer.link.Link": _is_link,
    "lasagne.layers.base.Layer": _is_layer,
    "nolearn.lasagne.base.NeuralNet": lambda s: (
        "train_history_" in s and "batch_iterator_train" in s
    ),
}


class RuleFinder:
    """Gives the `TypeRule` of live objects and of stand-ins, and remembers it for one walk."""

    def __init__(self) -> None:
        self._rule_for = functools.cache(rule_for)

    def __call__(self, obj: Any, state: Any = None) -> TypeRule:
        """`state` is for a stand-in that has yet to be given it."""
        cls: Any = type(obj)
        if not issubclass(cls, Missing):
            return self._rule_for(cls)
        state = state if isinstance(state, dict) else vars(obj)
        return self._rule_for(cls, *(base for base, matches in _BASES.items() if matches(state)))
