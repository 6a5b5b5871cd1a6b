"""skorch, which hides a net's module and optimizer in a nested pickle."""

import copyreg
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.files.source import Source
from gpupickle.loading import detect
from gpupickle.objects.stubs import is_packed, is_stub
from gpupickle.objects.walk import parts_of
from gpupickle.registry import BACKENDS, TYPE_RULES, Part, StateHooks
from gpupickle.unpickling.loop import raw_bytes
from gpupickle.unpickling.session import active_session, current_session

_NET = "skorch.net.NeuralNet"
_PREFIXES = "cuda_dependent_attributes_"
_BLOB = "__cuda_dependent_attributes__"
_EMPTY_BLOBS = [pickle.dumps({}, protocol) for protocol in range(2, 6)]
_INITIALIZED = {"modules": "module", "criteria": "criterion", "optimizers": "optimizer"}


def get_state(net: Any, getstate: Callable[[Any], Any]) -> Any:
    """Return the net's state with its modules inline.

    skorch would pack them into a nested pickle, so this calls `__getstate__` on a copy that lists
    no CUDA attributes.
    """
    twin = object.__new__(type(net))
    vars(twin).update(vars(net), **{_PREFIXES: []})
    return {**getstate(twin), _PREFIXES: getattr(net, _PREFIXES)}


def set_state(net: Any, state: Any, setstate: Callable[[Any, Any], None]) -> None:
    setstate(net, open_blob(net, state) if active_session() else state)


TYPE_RULES.add("state_hooks", _NET)(StateHooks(get_state, set_state))


@TYPE_RULES.add("reduce", _NET)
def reduce_net(net: Any) -> Any:
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (type(net),), get_state(net, lambda twin: twin.__getstate__())


@TYPE_RULES.add("repair", _NET)
@TYPE_RULES.add("check_state", _NET)
def open_blob(net: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Open the nested pickle under this load's options, and leave skorch an empty one."""
    session, state = current_session(), {**state}
    if _BLOB in state and not (type(state[_BLOB]) is bytes and state[_BLOB] in _EMPTY_BLOBS):
        hidden, _ = detect.read(Source.of(raw_bytes(session, state[_BLOB])), session)
        state = {**state, **hidden, _BLOB: _EMPTY_BLOBS[0]}
    return state


@TYPE_RULES.add("repair", _NET)
def repair_net(net: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Add what today's skorch expects of a net from an older one."""
    if is_stub(net) or is_packed(state):
        return state
    added = {**stored_defaults(type(net), "skorch"), "_params_to_validate": set()}
    added |= {"history_": state["history"]} if "history" in state else {}
    added |= {f"_{kind}": [name] for kind, name in _INITIALIZED.items() if f"{name}_" in state}
    return {**state, **{name: added[name] for name in added if name not in state}}


@BACKENDS.add("resolve", "skorch")
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    renamed = (module, qualname) == ("skorch.dataset", "CVSplit")
    return session.names.find(module, "ValidSplit") if renamed else NotImplemented


@TYPE_RULES.add("repair", "skorch.callbacks.base.Callback")
def repair_callback(callback: Any, state: Any) -> Any:
    return {**stored_defaults(type(callback), "skorch"), **state} if type(state) is dict else state


@TYPE_RULES.add("parts", _NET)
def name_net(net: Any) -> Iterator[Part]:
    """List a net's parts. Its weights are those of the fitted modules, such as ``module_``."""
    fitted = [f"{name}_" for name in vars(net).get("_modules") or ["module"]]
    return (part._replace(not_a_weight=part.name not in fitted) for part in parts_of(net))
