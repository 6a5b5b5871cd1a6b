"""Load cuML's arrays as CuPy's, and its estimators as their twins in scikit-learn."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.backends import rapids
from gpupickle.backends.cuml import forests, linear
from gpupickle.backends.cuml.estimators import TWINS
from gpupickle.backends.cuml.state import Saved
from gpupickle.errors import GPUPickleError
from gpupickle.imports import dotted_name, file_of, imported, is_importable
from gpupickle.objects.stubs import Missing
from gpupickle.objects.walk import parts_of
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Part, ReplaceWith
from gpupickle.unpickling.session import current_session

_ESTIMATORS = [f"cuml.{name}" for name in TWINS]
_DESCRIPTOR = "cuml.common.array_descriptor.CumlArrayDescriptorMeta"
_ARRAYS_REMAIN = "gpupickle.weights gives its fitted arrays"
_NO_TWIN = {
    "UMAP": "its transform is random, so no other library's can give the same answers",
    "HDBSCAN": "scikit-learn's HDBSCAN cannot place new points in the clusters, as cuML's can",
    **dict.fromkeys(
        ("CountVectorizer", "HashingVectorizer", "TfidfVectorizer"),
        "it splits text into words by other rules than scikit-learn's",
    ),
}


class _Array:
    @staticmethod
    def host_deserialize(header: dict[str, Any], frames: list[Any]) -> Any:
        """Make an array of its frame, which until 23.02 is only bytes."""
        session, options = current_session(), header["constructor-kwargs"]
        if "type-serialized" in header and not session.runs_code:
            rapids.open_pickle(header["type-serialized"])  # to judge what cuML would run
        is_array = isinstance(frames[0], np.ndarray | LazyArray)
        host = np.asarray(frames[0]) if is_array else np.frombuffer(frames[0], "u1")
        dtype, shape = np.dtype(options["dtype"]), tuple(options["shape"])
        if (host.dtype, host.shape) != (dtype, shape):
            host = host.reshape(-1).view(dtype).reshape(shape, order=options.get("order", "C"))
        return session.placer.array(host, "cupy")


@BACKENDS.add("resolve", "cuml")
def resolve(module: str, qualname: str) -> Any:
    if rapids.stays_on_gpu("cuml") or _is_built_for_cpu():
        return NotImplemented
    if qualname.startswith("CumlArray.") or qualname == "CumlArray":
        return _Array.host_deserialize if "." in qualname else _Array
    reason = _NO_TWIN.get(qualname, "cuML runs only on a GPU, and scikit-learn has no twin of this")
    return rapids.part(module, qualname, f"{reason}; {_ARRAYS_REMAIN}")


def _is_built_for_cpu() -> bool:
    """Whether the cuML that is here is cuml-cpu, of 23.10 to 25.04, which needs no GPU."""
    module = "cuml.internals.device_support"
    is_there = current_session().runs_code and file_of(module) and is_importable(module)
    return bool(is_there) and imported(module, "GPU_ENABLED") is False


@BACKENDS.add("resolve", "raft", "pylibraft")
def resolve_handle(module: str, qualname: str) -> Any:
    """An estimator's handle on the GPU. Other projects are called `raft` too."""
    is_handle = module.endswith("raft.common.handle")
    return resolve(module, qualname) if is_handle else NotImplemented


@TYPE_RULES.add("repair", *_ESTIMATORS)
def make_twin(estimator: Any, state: Any) -> Any:
    """Put scikit-learn's estimator in the place of a stub for cuML's."""
    if not isinstance(estimator, Missing) or type(state) is not dict:
        return state
    name = dotted_name(estimator)
    twin = TWINS[name.removeprefix("cuml.")]
    rapids.use_up([estimator, state])
    module, _, qualname = f"sklearn.{twin.name}".rpartition(".")
    if (cls := rapids.twin_class(module, qualname)) is None:
        return state
    try:
        model = twin.make(cls, Saved(state))
    except (GPUPickleError, MemoryError, Warning):
        raise
    except Exception as error:
        rapids.refuse(name, error)
        return state
    return ReplaceWith(model)


@TYPE_RULES.add("repair", _DESCRIPTOR)
def repair_descriptor(descriptor: Any, state: Any) -> Any:
    """Say that an array is now CuPy's, so that cuML can use a stub that is saved again."""
    is_replaced = isinstance(descriptor, Missing) and state.get("input_type") == "cuml"
    return {**state, "input_type": "cupy"} if is_replaced else state


@TYPE_RULES.add("parts", _DESCRIPTOR, "cuml.internals.outputs.ArrayIndexPair")
def name_wrapped_array(wrapper: Any) -> Iterator[Part]:
    """Name an array as the attribute that users know it by."""
    for part in parts_of(wrapper):
        yield part._replace(name="") if part.name in ("input_value", "array") else part


@TYPE_RULES.add("parts", *_ESTIMATORS)
def name_fitted_arrays(estimator: Any) -> Iterator[Part]:
    """Name an estimator's arrays as its twin does, and list those that a solver or bytes hide."""
    hidden = _hidden_arrays(Saved(vars(estimator))) if isinstance(estimator, Missing) else []
    for part in parts_of(estimator):
        public = part.name[1:]
        if part.name.startswith("_") and public.endswith("_") and public not in vars(estimator):
            yield part._replace(name=public)
        elif not (hidden and part.name == "treelite_serialized_model"):
            yield part
    yield from hidden


def _hidden_arrays(saved: Saved) -> list[Part]:
    with contextlib.suppress(Exception):  # it is not fitted, or its layout is not known
        if "solver_model" in saved.raw and "coef_" not in saved:
            return list(map(Part, ("coef_", "intercept_"), linear.weights(saved)))
        if "n_estimators" in saved.raw:
            trees = enumerate(forests.read_trees(saved))
            return [Part(f"estimators_.{at}.tree_", tree._asdict()) for at, tree in trees]
    return []


@NAME_RULES.add("call", "_pickle.loads")
def load_nested(data: Any, *args: Any) -> Any:
    """Pass over the function that `cuml.accel` stores, which may be another Python's bytecode.

    Without the accelerator, all that it does is to return the scikit-learn estimator beside it.
    """
    is_accelerators = type(data) is bytes and b"_ReconstructProxy._reconstruct" in data
    session = current_session()
    if is_accelerators and not (session.runs_code and "cuml.accel" in sys.modules):
        return session.names.allow_call(lambda class_name, estimator, *rest: estimator)
    return session.names.original("_pickle", "loads")(data, *args)  # a stub, if it may not run
