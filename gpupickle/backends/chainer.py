"""Chainer. The models of every version load as those of Chainer 7."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.arrays.library import is_host
from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.recipes import DeviceValue, Name
from gpupickle.objects.stubs import ARGS, is_stub
from gpupickle.objects.walk import Step, parts_of, walk
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Part, Placeholder, ReplaceWith
from gpupickle.unpickling.session import current_session

_MOST_REPEATS = 10_000  # the links of a damaged file may hold each other
_LINK = "chainer.link.Link"
_GPU = "chainer.backends.cuda.GpuDevice"
_CPU = "chainer.backends._cpu", "CpuDevice"


def _chainer() -> Any:
    return importlib.import_module("chainer")


# Devices


@TYPE_RULES.add("reduce", _GPU)
def reduce_device(device: Any) -> DeviceValue:
    return DeviceValue(Name(*_CPU)(), "chainer.device", f"cuda:{device.device.id}")


@NAME_RULES.add("bind", "chainer.device")
def bind_device(on_host: Any, device: str, extra: None) -> Any:
    target = current_session().placer.follow(device, "cupy")
    return on_host if is_host(target) else _chainer().get_device(target.replace("cuda", "@cupy"))


@TYPE_RULES.add("repair", _GPU)
def repair_device(device: Any, state: dict[str, Any]) -> Any:
    """Replace a GPU device whose CuPy device went to the CPU. Parameters are then sent to it."""
    session, inner = current_session(), state["device"]
    if is_stub(inner):
        (_, _, name, _), _ = vars(inner)[ARGS]
        return ReplaceWith(
            session.placer.bind(DeviceValue(session.names.find(*_CPU)(), "chainer.device", name))
        )
    return ReplaceWith(session.names.find(*_CPU)()) if inner.id < 0 else state


def _device_of(array: Any) -> Any:
    return _chainer().backend.get_device_from_array(array)


# Variables


def _recover_parameter(data: Any, name: Any, grad: Any, *rest: Any) -> Any:
    """Rebuild a parameter. Until Chainer 6, its pickle and a variable's had no device."""
    rest = (*rest, _device_of(data)) if len(rest) == 2 else rest
    return _chainer().variable._recover_parameter(data, name, grad, *rest)


def _create_variable(data: Any, name: Any, grad: Any, needs_grad: bool, device: Any = None) -> Any:
    device = device or _device_of(data)
    return _chainer().variable._create_variable(data, name, grad, needs_grad, device)


def _old_variable(data: Any, volatile: Any = None, name: Any = None, grad: Any = None) -> Any:
    return _chainer().Variable(data, name=name, grad=grad)


# Links


@TYPE_RULES.add("repair", _LINK)
def repair_link(link: Any, state: dict[str, Any]) -> dict[str, Any]:
    if is_stub(link) or type(state) is not dict or "_params" not in state:
        return state
    state = dict(state)
    if "_device" not in state:
        index = state.pop("_device_id", None) or 0
        on_gpu = DeviceValue(_chainer().get_device("@numpy"), "chainer.device", f"cuda:{index}")
        state["_device"] = (
            on_gpu.on_host if state.pop("_cpu", True) else current_session().placer.bind(on_gpu)
        )
    for name in "_params", "_persistent", "_children":  # once lists, as a ChainList's still is
        if name in state and not (name == "_children" and isinstance(link, _chainer().ChainList)):
            state[name] = set(state[name])
    for name in state["_params"]:
        if not isinstance(state[name], _chainer().Parameter):
            state[name] = _chainer().Parameter(state[name].array, name=name)
        state[name].to_device(state["_device"])
    for name in state["_persistent"]:  # CuPy's pickles forget the device
        if isinstance(state[name], _chainer().get_array_types()):
            state[name] = state["_device"].send(state[name])
    return {**_added_to(type(link), state), **state}


def _added_to(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """What the links of Chainer 7 have, and older ones may lack."""
    added = {**vars(_chainer().Link()), **stored_defaults(cls, "chainer")}
    bases = {base.__name__ for base in cls.__mro__}
    if "BatchNormalization" in bases:
        added["_highprec_dtype"] = getattr(state.get("avg_mean"), "dtype", None)
        added |= {"_initial_avg_mean": None, "_initial_avg_var": None}
    if bases & {"Convolution2D", "Deconvolution2D"}:
        added |= {"dilate": (1, 1), "groups": 1, "cudnn_fast": False, "x_layout": None}
    return {name: value for name, value in added.items() if name not in ("in_size", "out_size")}


# Until 1.5, parameters were held by functions, in a FunctionSet.


def _function_set(links: Any, **members: Any) -> Any:
    chain = _chainer().Chain()
    with chain.init_scope():
        for name, member in members.items():
            setattr(chain, name, member)
    return chain


def _linear(links: Any, **old: Any) -> Any:
    bias = old.get("b")
    return links.Linear(*old["W"].shape[::-1], bias is None, old["W"], bias)


def _convolution(links: Any, **old: Any) -> Any:
    (outputs, inputs, *size), bias = old["W"].shape, old.get("b")
    geometry = tuple(size), (old["sy"], old["sx"]), (old["ph"], old["pw"])
    return links.Convolution2D(inputs, outputs, *geometry, bias is None, old["W"], bias)


def _embedding(links: Any, **old: Any) -> Any:
    return links.EmbedID(*old["W"].shape, old["W"])


def _batch_normalization(links: Any, **old: Any) -> Any:
    names = ("gamma", "beta", "avg_mean", "avg_var")
    initial = {f"initial_{name}": old[name].reshape(-1) for name in names}
    initial["initial_avg_var"] = initial["initial_avg_var"] - old["eps"]  # which it then included
    return links.BatchNormalization(old["gamma"].size, old["decay"], old["eps"], **initial)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "FunctionSet": _function_set,
    "Linear": _linear,
    "Convolution2D": _convolution,
    "EmbedID": _embedding,
    "BatchNormalization": _batch_normalization,
}


class _Function(Placeholder):
    """One of those functions, which loads as a link. A subclass for each bears its name."""

    def finish(self, state: dict[str, Any]) -> Any:
        types = _chainer().get_array_types()
        arrays = [value for value in state.values() if isinstance(value, types)]
        to_host = _chainer().get_device("@numpy").send
        state = {key: to_host(v) if isinstance(v, types) else v for key, v in state.items()}
        link = _FUNCTIONS[type(self).__name__](_chainer().links, **state)
        return link.to_device(_device_of(arrays[0])) if arrays else link


_OLD_NAMES = {
    "chainer.variable._recover_parameter": _recover_parameter,
    "chainer.variable._create_variable": _create_variable,
    "chainer.variable.Variable": _old_variable,
    "chainer.flag.Flag": str,
}


@BACKENDS.add("resolve", "chainer")
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    if (module, qualname) == ("chainer.cuda", "_reconstruct"):  # PyCUDA's arrays, until 1.3
        return lambda host, *_: session.placer.array(host, "cupy")
    if not (session.runs_code and session.names.can_import("chainer")):
        return NotImplemented
    if module.startswith("chainer.function") and qualname in _FUNCTIONS:
        return type(qualname, (_Function,), {})
    return _OLD_NAMES.get(f"{module}.{qualname}", NotImplemented)


# Weights


@TYPE_RULES.add("parts", _LINK)
def name_link(root: Any) -> Iterator[Part]:
    """The names under which `save_npz` stores a link's arrays, such as "l1/W"."""
    repeats = iter(range(1, _MOST_REPEATS))  # a shared link has each of its names
    for step in walk(root, _links_in, again=lambda link: next(repeats, None)):
        prefix, state = step.key, attributes_of(step.value)
        own, children = _members(state.get("_persistent")), _children(state)
        for part in sorted(parts_of(step.value), key=lambda part: part.name):
            if part.name in _members(state.get("_params")):  # as has a tied parameter
                yield next(name_variable(part.value))._replace(name=prefix + part.name)
                yield part._replace(name=prefix + part.name, not_a_weight=True)
            elif part.name not in ("_children", *children):
                yield part._replace(name=prefix + part.name, not_a_weight=part.name not in own)


def _links_in(step: Step) -> list[tuple[str, Any]]:
    children = _children(attributes_of(step.value))
    return [(f"{step.key}{name}/", child) for name, child in children.items()]


def _children(state: dict[str, Any]) -> dict[str, Any]:
    """A `Chain` lists the names of its links, and a `ChainList` the links themselves."""
    return dict(
        (child, state.get(child)) if type(child) is str else (str(number), child)
        for number, child in enumerate(_members(state.get("_children")))
    )


def _members(names: Any) -> list[Any]:
    names = next(iter(vars(names).get(ARGS, [()]))) if is_stub(names) else names or ()
    return sorted(names) if all(type(name) is str for name in names) else list(names)


@TYPE_RULES.add(
    "parts",
    "chainer.variable.Variable",
    "chainer.variable._recover_parameter",
    "chainer.variable._create_variable",
)
def name_variable(variable: Any) -> Iterator[Part]:
    if is_stub(variable):
        data, *rest = vars(variable).get(ARGS) or [vars(variable).get("data")]
    else:
        data, rest = variable.array, [variable._grad, getattr(variable, "update_rule", None)]
    yield Part("", data)
    yield Part("training", rest, not_a_weight=True)
