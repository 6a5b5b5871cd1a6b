"""Make a symbolic graph that was built for a GPU, or by an older Theano, run on the CPU."""

import copyreg
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.backends.theano.arrays import DEVICE, GPU_PACKAGES
from gpupickle.imports import dotted_name, import_name
from gpupickle.objects.recipes import DeviceValue, Name
from gpupickle.objects.stubs import Missing, construct, is_stub, make_stub
from gpupickle.objects.walk import parts_of
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Part
from gpupickle.unpickling.session import Session, current_session

_IDENTITY = "theano.compile.ops", "ViewOp"
_TYPE = "theano.tensor.type", "TensorType"
_VARIABLES = {
    "SharedVariable": ("theano.tensor.sharedvar", "TensorSharedVariable"),
    "Variable": ("theano.tensor.var", "TensorVariable"),
    "Constant": ("theano.tensor.var", "TensorConstant"),
}
_TRANSFERS = ("HostFromGpu", "GpuFromHost", "GpuToGpu", "GpuContiguous")
_ON_CPU = {
    **{f"{a}{kind}": cpu for a in ("CudaNdarray", "GpuArray") for kind, cpu in _VARIABLES.items()},
    **dict.fromkeys(("CudaNdarrayType", "GpuArrayType"), _TYPE),
    **dict.fromkeys(_TRANSFERS, _IDENTITY),
    **dict.fromkeys(
        ("CudaNdarrayConstantSignature", "GpuArraySignature"),
        ("theano.tensor.var", "TensorConstantSignature"),
    ),
}
_MOVED = {
    "theano.sandbox.rng_mrg.GPU_mrg_uniform": ("theano.sandbox.rng_mrg", "mrg_uniform"),
    "theano.sandbox.rng_mrg.GPUA_mrg_uniform": ("theano.sandbox.rng_mrg", "mrg_uniform"),
    "theano.gpuarray.rng_mrg.GPUA_mrg_uniform": ("theano.sandbox.rng_mrg", "mrg_uniform"),
    "theano.tensor.signal.downsample.DownsampleFactorMax": ("theano.tensor.signal.pool", "Pool"),
    **{
        f"theano.tensor.signal.downsample.{old}": ("theano.tensor.signal.pool", "MaxPoolGrad")
        for old in ("DownsampleFactorMaxGrad", "MaxPoolGrad")
    },
}
# What only a compiled function's optimized graph is made of. That graph is never used again.
_DISCARDED = (
    *GPU_PACKAGES,
    *("theano.gof.fg", "theano.gof.toolbox", "theano.gof.destroyhandler", "theano.gof.opt."),
    *("theano.misc.ordered_set", "theano.tensor.opt.ShapeFeature"),
    "theano.compile.function_module.Supervisor",
)


class _Nodes(list[Any]):
    """The nodes that this load has yet to upgrade."""


def is_usable(session: Session) -> bool:
    return session.runs_code and session.names.can_import("theano")


@BACKENDS.add("resolve", "theano")
def resolve(module: str, qualname: str) -> Any:
    """Find the CPU's counterpart of a name. Importing a GPU package would start a device."""
    session, name = current_session(), f"{module}.{qualname}"
    if not is_usable(session):
        return NotImplemented
    if cpu := _MOVED.get(name) or (module.startswith(GPU_PACKAGES) and _ON_CPU.get(qualname)):
        return session.names.find(*cpu)
    return make_stub(module, qualname) if name.startswith(_DISCARDED) else NotImplemented


@TYPE_RULES.add("repair", ".".join(_TYPE))
def repair_type(kind: Any, state: dict[str, Any]) -> dict[str, Any]:
    if "numpy_dtype" in state:
        return {"sparse_grad": False, **state}
    dtype = state.get("dtype", "float32")  # a CudaNdarrayType has no other, and does not say
    kept = {name: state.get(name) for name in ("broadcastable", "name")}
    return {**kept, "dtype": dtype, "numpy_dtype": np.dtype(dtype), "sparse_grad": False}


@TYPE_RULES.add("repair", "theano.gof.op.PureOp")
def repair_op(op: Any, state: Any) -> Any:
    if type(state) is not dict:
        return state
    added = stored_defaults(type(op), "theano")
    if type(op).__name__.startswith("AbstractConv2d"):
        added = {**added, "convdim": 2, "filter_dilation": (1, 1)}
    return {**added, **state}


@TYPE_RULES.add("repair", "theano.sandbox.rng_mrg.MRG_RandomStreams")
def repair_streams(streams: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {"default_instance_seed": 12345, **state, "use_cuda": False}


@TYPE_RULES.add("repair", "theano.gof.graph.Apply")
def repair_node(node: Any, state: Any) -> Any:
    """Note a node, to be upgraded when its op and its variables have their states too."""
    session = current_session()
    if is_usable(session):
        if not session.local(_Nodes):
            session.later(upgrade_nodes)
        session.local(_Nodes).append(node)
    return state


def upgrade_nodes() -> None:
    pending = current_session().local(_Nodes)
    nodes, pending[:] = list(pending), []
    for node in nodes:
        if upgrade := _UPGRADES.get(type(node.op).__name__):
            upgrade(node, importlib.import_module("theano.tensor"))


def _upgrade_sampler(node: Any, tensor: Any) -> None:
    """Turn the generator's state, which the old GPU backend keeps as float32, into integers."""
    state, update = node.inputs[0], node.outputs[0]
    update.type = tensor.TensorType("int32", (False, False))
    if state.type.dtype == "float32" and hasattr(state, "container"):
        state.type = state.container.type = update.type
        storage = state.container.storage
        storage[0] = storage[0].view("int32").reshape(-1, 6)


def _upgrade_maximum(node: Any, tensor: Any) -> None:
    """Move the axis from the inputs into the op."""
    if len(node.inputs) == 2:
        axes = node.inputs.pop().data
        axes = range(node.inputs[0].ndim) if axes is None else np.atleast_1d(axes).tolist()
        node.op = tensor.basic.MaxAndArgmax(list(axes))


def _upgrade_pool(node: Any, tensor: Any) -> None:
    """Move the window from the op into the inputs."""
    old = vars(node.op)
    if "ds" in old:
        window = old["ds"], old.get("st") or old["ds"], old.get("padding", (0, 0))
        node.inputs = [*node.inputs, *(tensor.constant(np.array(row, "int64")) for row in window)]
        mode = {} if type(node.op).__name__ == "MaxPoolGrad" else {"mode": old.get("mode", "max")}
        node.op = type(node.op)(ignore_border=old["ignore_border"], **mode)


_UPGRADES: dict[str, Callable[[Any, Any], None]] = {
    "mrg_uniform": _upgrade_sampler,
    "MaxAndArgmax": _upgrade_maximum,
    **dict.fromkeys(("Pool", "MaxPoolGrad", "AveragePoolGrad"), _upgrade_pool),
}

# Saving. Only the gpuarray backend runs on a Python that gpupickle does.


def _on_cpu(value: Any) -> DeviceValue:
    return DeviceValue(value, "theano.cpu", DEVICE)


@TYPE_RULES.add("reduce", "theano.gpuarray.type.GpuArrayType")
def reduce_type(kind: Any) -> DeviceValue:
    return _on_cpu(import_name(*_TYPE)(kind.dtype, kind.broadcastable, kind.name))


@TYPE_RULES.add("reduce", *(f"theano.gpuarray.basic_ops.{name}" for name in _TRANSFERS))
def reduce_transfer(op: Any) -> DeviceValue:
    return _on_cpu(import_name(*_IDENTITY)())


@TYPE_RULES.add("reduce", *(f"theano.gpuarray.type.GpuArray{kind}" for kind in _VARIABLES))
def reduce_variable(variable: Any) -> Any:
    name = next(cls.__name__ for cls in type(variable).__mro__ if cls.__name__ in _ON_CPU)
    make = copyreg._reconstructor  # type: ignore[attr-defined]
    return make, (import_name(*_ON_CPU[name]), object, None), variable.__getstate__()


# Compiled functions. One is kept as its inputs and outputs, and is compiled anew on loading.

_MODULE = "theano.compile.function_module"
_STACK_BYTES = 512 << 20
_DEEPEST = 200_000


class _Pending(set[int]):
    """The ids of the functions that this load is to compile."""


def _arguments(maker: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments for `orig_function`, without the mode, which names the writer's GPU."""
    outputs = None if maker.get("return_none") else maker["outputs"]
    outputs = maker["outputs"][0] if maker.get("unpack_single") else outputs
    inplace = maker.get("accept_inplace", False)
    return maker["inputs"], outputs, None, inplace, None, None, "ignore", maker.get("output_keys")


@TYPE_RULES.add("reduce", f"{_MODULE}.Function")
def reduce_function(function: Any) -> Any:
    return Name(_MODULE, "orig_function"), _arguments(vars(function.maker))


@TYPE_RULES.add(
    "parts",
    *(f"{_MODULE}.{name}" for name in ("Function", "_constructor_Function", "orig_function")),
)
def name_function(function: Any) -> Iterator[Part]:
    return (part._replace(not_a_weight=True) for part in parts_of(function))


@NAME_RULES.add("use", f"{_MODULE}._constructor_FunctionMaker")
def rebuild_maker(arguments: dict[str, Any]) -> Any:
    session = current_session()
    if is_usable(session):
        return arguments
    return construct(_absent("_constructor_FunctionMaker"), (arguments,), None, "call")


@NAME_RULES.add("use", f"{_MODULE}._constructor_Function")
def rebuild_function(maker: Any, *rest: Any) -> Any:
    """Make an empty function, which is compiled once every graph has been repaired."""
    session = current_session()
    if not is_usable(session):
        return construct(_absent("_constructor_Function"), (maker, *rest), None, "call")
    function = object.__new__(import_name(_MODULE, "Function"))
    pending = session.local(_Pending)
    pending.add(id(function))

    def compile_it() -> None:
        upgrade_nodes()
        if id(function) in pending:
            _compile_into(function, maker if type(maker) is dict else vars(maker))

    session.later(compile_it)
    return function


def discard(function: Any) -> None:
    """Do not compile a function of this load: its owner will make another."""
    current_session().local(_Pending).discard(id(function))


def _absent(qualname: str) -> Any:
    current_session().names.note_missing(f"{_MODULE}.{qualname}")
    return make_stub(_MODULE, qualname)


def _compile_into(function: Any, maker: dict[str, Any]) -> None:
    theano, session = importlib.import_module("theano"), current_session()
    outputs = maker["outputs"] if isinstance(maker["outputs"], list | tuple) else [maker["outputs"]]
    ends = [getattr(output, "variable", output) for output in outputs if output is not None]
    ends += [spec.update for spec in maker["inputs"] if getattr(spec, "update", None) is not None]
    owners = (variable.owner for variable in theano.gof.graph.ancestors(ends) if variable.owner)
    lacking = {dotted_name(node.op) for node in owners if is_stub(node.op)}
    for name in lacking:
        session.names.note_missing(name, "a compiled function uses it, and it has no CPU form")
    if lacking:
        function.__class__ = _Uncompiled
        vars(function).update(maker)
    else:
        compiled = deeply(lambda: import_name(_MODULE, "orig_function")(*_arguments(maker)))
        vars(function).update(vars(compiled))


class _Uncompiled:
    """A function that cannot be compiled here, with the inputs and outputs that it had."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Missing.__call__(make_stub(_MODULE, "Function")())


def deeply(compile_it: Callable[[], Any]) -> Any:
    """Compile a graph, on a stack of its own if it is too deep for Theano's recursion."""
    try:
        return compile_it()
    except RecursionError:
        pass
    from concurrent.futures import ThreadPoolExecutor

    limit, size = sys.getrecursionlimit(), threading.stack_size(_STACK_BYTES)
    try:
        sys.setrecursionlimit(_DEEPEST)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(compile_it).result()
    finally:
        sys.setrecursionlimit(limit)
        threading.stack_size(size)
