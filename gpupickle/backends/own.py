"""The names of ours that files contain, and our own types."""

from typing import Any

from gpupickle.backends import numpy as numpy  # which has the rules for `LazyArray`
from gpupickle.imports import LOCK, ours
from gpupickle.objects.attributes import vars_of
from gpupickle.objects.stubs import Missing, is_packed
from gpupickle.registry import BACKENDS, TYPE_RULES
from gpupickle.unpickling.allowed import ALLOWED
from gpupickle.unpickling.session import current_session


@BACKENDS.add("resolve", "gpupickle")
def resolve_stored(module: str, qualname: str) -> Any:
    """Give even a lazy load the functions of ours that lead to a file's arrays and code."""
    session = current_session()
    if not (session.is_lazy and module == "gpupickle.stored" and (module, qualname) in ALLOWED):
        return NotImplemented
    session.names.needed.add((module, qualname))
    return ours(f"stored.{qualname}")


@TYPE_RULES.add("parts", "gpupickle.stored.keras_model")
def name_keras_model(stub: Any) -> Any:
    with LOCK:
        from gpupickle.backends.keras import name_stored_model

    return name_stored_model(stub)


@TYPE_RULES.add("repair", "gpupickle.mixin.PortableNet")
def repair_portable_net(net: Any, packed: Any) -> Any:
    """Unpack a state of version 1 for a stub, or where a `__setstate__` would not."""
    with LOCK:
        from gpupickle.mixin import state
        from gpupickle.mixin.net import PortableNet

    if not is_packed(packed):
        return packed
    if isinstance(net, Missing):
        return state.unpack(net, packed)

    def unpack_attributes() -> None:
        if is_packed(vars_of(net)):  # by `self.__dict__.update(state)`
            PortableNet.__setstate__(net, {key: vars(net).pop(key) for key in packed})

    current_session().later(unpack_attributes)
    return packed
