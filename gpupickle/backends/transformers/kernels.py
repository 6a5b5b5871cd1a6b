"""The optional package `kernels`, which leaves a wrapper of its own in each attention layer.

A model gives the same answers without one. So a file neither needs the package, nor lacks it.
"""

import inspect
from typing import Any

from gpupickle.imports import exists
from gpupickle.registry import BACKENDS, TYPE_RULES
from gpupickle.unpickling.session import current_session

_WRAPPERS = "_kernel_funcs"


class _Absent:
    """Takes a wrapper's place and its state, until the load is done."""

    def __setstate__(self, state: Any) -> None:
        pass


@BACKENDS.add("resolve", "kernels")
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    if qualname != "_rebuild_kernel_func" or session.is_lazy:
        return NotImplemented
    return NotImplemented if session.runs_code and exists(module, qualname) else _absent


def _absent(*name: str) -> _Absent:
    return _Absent()


@TYPE_RULES.add("after_load", "transformers.modeling_utils.PreTrainedModel")
def fit_wrappers(model: Any) -> None:
    """Give each layer the wrappers that its class expects here, and none that it does not."""
    for layer in model.modules():
        held = vars(layer).get(_WRAPPERS, {})
        if _Absent in map(type, held.values()):
            del vars(layer)[_WRAPPERS]
        forward = type(layer).forward
        names = forward.__code__.co_names if inspect.isfunction(forward) else ()
        if _WRAPPERS in names and _WRAPPERS not in vars(layer):
            wrapped = inspect.getclosurevars(forward).nonlocals["decorator_args"]
            vars(layer)[_WRAPPERS] = {
                getattr(each, "__name__", each.kernel_layer_name): type(each)() for each in wrapped
            }
