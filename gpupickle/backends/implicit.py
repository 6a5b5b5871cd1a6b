"""implicit, which has a GPU class and a CPU class for each recommender."""

from typing import Any

import numpy as np

from gpupickle.arrays.library import Library, is_host
from gpupickle.imports import dotted_name, import_name
from gpupickle.objects.recipes import DeviceValue
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES
from gpupickle.unpickling.session import current_session

_MODELS = {"als": "AlternatingLeastSquares", "bpr": "BayesianPersonalizedRanking"}
_ON_GPU = [f"implicit.gpu.{module}.{name}" for module, name in _MODELS.items()]
_ON_CPU = [f"implicit.cpu.{module}.{name}" for module, name in _MODELS.items()]
_NOT_CARRIED_OVER = ("cg_steps", "fit_callback")  # by `to_cpu` and `to_gpu`


class Implicit(Library):
    """Says only whether implicit can use a GPU. Its pickles hold NumPy's arrays."""

    package = "implicit"

    def devices(self) -> list[str]:
        return ["cuda:0"] if import_name("implicit.gpu", "HAS_CUDA") else []


BACKENDS.add("library", "implicit")(Implicit())


def _stays_on_gpu() -> bool:
    return not is_host(current_session().placer.follow("cuda:0", "implicit"))


def _converted(model: Any, method: str) -> Any:
    twin = getattr(model, method)()
    vars(twin).update(
        {name: vars(model)[name] for name in _NOT_CARRIED_OVER if name in vars(model)}
    )
    return twin


@TYPE_RULES.add("reduce", *_ON_GPU)
def reduce_model(model: Any) -> Any:
    if dotted_name(model) not in _ON_GPU:  # `to_cpu` would drop a subclass
        return NotImplemented
    return DeviceValue(_converted(model, "to_cpu"), "implicit.model", "cuda:0")


@NAME_RULES.add("bind", "implicit.model")
def bind_model(on_host: Any, device: str, extra: None) -> Any:
    return _converted(on_host, "to_gpu") if _stays_on_gpu() else on_host


@BACKENDS.add("resolve", "implicit")
def resolve(module: str, qualname: str) -> Any:
    """Load a GPU model from another tool's file as the CPU class, if that is where it is to go."""
    names = current_session().names
    if f"{module}.{qualname}" in _ON_GPU and names.can_import("implicit") and not _stays_on_gpu():
        return names.find(module.replace(".gpu.", ".cpu."), qualname)
    return NotImplemented


@TYPE_RULES.add("after_load", *_ON_CPU)
def fit_to_cpu(model: Any) -> None:
    """Give a model that had a GPU's state what the CPU class needs."""
    state = vars(model)
    if "_knn" in state:
        # The GPU's cached products include the regularization, which the CPU would add again.
        for name in "_knn", "_solver", "_XtX", "_YtY", "_item_norms_host", "_user_norms_host":
            state.pop(name, None)
        state.update({**vars(type(model)()), **state})
    for name in "user_factors", "item_factors":  # the CPU's routines take no half precision
        if getattr(state.get(name), "dtype", None) == np.float16:
            state[name], state["dtype"] = state[name].astype(np.float32), np.dtype(np.float32)
