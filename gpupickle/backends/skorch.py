"""skorch, which hides a net's module and optimizer in a nested pickle."""

import copyreg
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle import containers
from gpupickle.format.source import Source
from gpupickle.machine import raw_bytes
from gpupickle.naming import parts_of
from gpupickle.registry import NAMERS, REDUCERS, REPAIRS, STATE_HOOKS, Part, StateHooks
from gpupickle.session import current_session

_NET = "skorch.net.NeuralNet"
_PREFIXES = "cuda_dependent_attributes_"
_BLOB = "__cuda_dependent_attributes__"
_EMPTY_BLOB = pickle.dumps({}, 2)


def get_state(net: Any, getstate: Callable[[Any], Any]) -> Any:
    """Take the state of a twin that has nothing to hide, and so leaves its nested pickle empty."""
    twin = object.__new__(type(net))
    vars(twin).update(vars(net), **{_PREFIXES: []})
    return {**getstate(twin), _PREFIXES: getattr(net, _PREFIXES)}


STATE_HOOKS.builtin[_NET] = StateHooks(get_state, lambda net, state, setstate: setstate(net, state))


@REDUCERS.add(_NET)
def reduce_net(net: Any) -> Any:
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (type(net),), get_state(net, lambda twin: twin.__getstate__())


@REPAIRS.add(f"skorch.{_BLOB}")
def repair_net(net: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Open the nested pickle under this load's policy, and leave skorch an empty one."""
    session = current_session()
    hidden, _ = containers.read(Source.of(raw_bytes(session, state[_BLOB])), session)
    return {**state, **hidden, _BLOB: _EMPTY_BLOB}


@NAMERS.add(_NET, f"skorch.{_PREFIXES}")
def name_net(net: Any) -> Iterator[Part]:
    """The weights are those of the fitted modules, whose names end in an underscore."""
    fitted = [f"{name}_" for name in vars(net).get("_modules") or ["module"]]
    return (part._replace(aside=part.name not in fitted) for part in parts_of(net))
