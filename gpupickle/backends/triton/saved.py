"""Save a kernel as its function and its decorators, without what has been compiled for a GPU."""

import ast
import functools
import operator
from typing import Any

from gpupickle.imports import import_name, imported
from gpupickle.objects.recipes import Call, Name, first
from gpupickle.registry import TYPE_RULES
from gpupickle.stored_code.own import SCRIPT, is_own_module

_KERNEL = "triton.runtime.jit.JITCallable", "triton.runtime.jit.KernelInterface"
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")

TYPE_RULES.add("decorated", *_KERNEL)(operator.attrgetter("fn"))


@TYPE_RULES.add("reduce", *_KERNEL)
def reduce_kernel(kernel: Any) -> Any:
    function = kernel.fn
    while hasattr(function, "fn"):
        function = function.fn
    module, qualname = function.__module__, function.__qualname__
    if imported(module, qualname) is kernel and not (module == SCRIPT or is_own_module(module)):
        return operator.getitem, ((Name(module, qualname),), 0)  # an installed package's
    reduce = _REDUCERS.get(type(kernel).__name__)
    return reduce(kernel) if reduce else NotImplemented


def _jit(kernel: Any) -> Any:
    options = {name: value for name in _JIT_OPTIONS if (value := getattr(kernel, name, None))}
    return functools.partial(import_name("triton", "jit"), **options), (_with_head(kernel),)


def _with_head(kernel: Any) -> Any:
    """A kernel's function, with the globals that its defaults and annotations name.

    Python has their values already, but Triton's compiler reads the source and looks them up.
    """
    function = kernel.fn
    head = ast.walk(kernel.parse().body[0].args) if hasattr(kernel, "parse") else ()
    names = {node.id for node in head if isinstance(node, ast.Name)} & function.__globals__.keys()
    module, bind = Call(getattr, function, "__globals__"), Name("builtins", "dict.setdefault")
    return first(function, *(bind(module, x, function.__globals__[x]) for x in sorted(names)))


def _autotuner(tuner: Any) -> Any:
    hooks = [name for name in ("pre_hook", "post_hook") if getattr(tuner, f"user_defined_{name}")]
    pruning = {
        "perf_model": tuner.perf_model,
        "top_k": tuner.configs_top_k,
        "early_config_prune": tuner.early_config_prune,
    }
    options = {"prune_configs_by": pruning, **{name: getattr(tuner, name) for name in hooks}}
    make = functools.partial(tuner.__class__, **options)
    fields = "fn", "arg_names", "configs", "keys", "reset_to_zero", "restore_value"
    return make, operator.attrgetter(*fields)(tuner)


_REDUCERS = {
    "JITFunction": _jit,
    "InterpretedFunction": _jit,  # what TRITON_INTERPRET=1 makes
    "ConstexprFunction": lambda function: (type(function), (function.fn,)),
    "Autotuner": _autotuner,
}
