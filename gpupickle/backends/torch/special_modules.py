"""Modules that torch refuses to pickle, or pickles so that they no longer run."""

import inspect
from collections import OrderedDict
from typing import Any

from gpupickle.backends.torch.storage import import_torch
from gpupickle.objects.recipes import Call, Name, prepared
from gpupickle.registry import TYPE_RULES

_MODULE = "torch.nn.modules.module.Module"
_QUANTIZED_CONV = "torch.ao.nn.quantized.modules.conv._ConvNd"
_NEW = Name("copyreg", "_reconstructor")
_ADD_CLASS = Name("torch.nn.utils.parametrize", "_inject_new_class")
_ADD_PROPERTY = Name("torch.nn.utils.parametrize", "_inject_property")
_HOOKS = "_load_state_dict_pre_hooks"


@TYPE_RULES.add("reduce", _MODULE)
def reduce_parametrized(module: Any) -> Any:
    """Save a parametrized module as its own class, of which torch then makes the subclass anew."""
    cls = module.__class__  # which for a redirected model is not its `type`
    if cls.__module__ != _ADD_CLASS.module or not cls.__name__.startswith("Parametrized"):
        return NotImplemented
    bare = _NEW(cls.__base__, object, None)
    properties = (_ADD_PROPERTY(bare, name) for name in module.parametrizations)
    state = super(cls, module).__getstate__()
    if type(state) is dict and state.get(_HOOKS):
        state[_HOOKS] = OrderedDict((key, _by_name(hook)) for key, hook in state[_HOOKS].items())
    return *prepared(bare, _ADD_CLASS(bare), *properties).reduced, state


def _by_name(hook: Any) -> Any:
    """Have torch make `weight_norm`'s hook anew. Stored as code, it would need the same Python."""
    if getattr(getattr(hook, "hook", None), "__name__", "") != "_weight_norm_compat_hook":
        return hook
    name = inspect.getclosurevars(hook.hook).nonlocals["name"]
    donor = Name("torch.nn", "ParameterDict")({name: Name("torch", "ones")(1, 1)})
    donor = Name("torch.nn.utils.parametrizations", "weight_norm")(donor, name)
    hooks = Name("collections", "OrderedDict.values")(Call(getattr, donor, _HOOKS))
    return Call(next, Call(iter, hooks))


@TYPE_RULES.add("reduce", _QUANTIZED_CONV)
def reduce_quantized(conv: Any) -> Any:
    """Save a quantized convolution with the call of `Module.__init__` that its own pickle lacks."""
    bare = _NEW(conv.__class__, object, None)
    return *prepared(bare, Name("torch.nn", "Module.__init__")(bare)).reduced, conv.__getstate__()


@TYPE_RULES.add("after_load", _QUANTIZED_CONV)
def complete_quantized(conv: Any) -> None:
    """Give one from any other pickle the attributes that every module needs."""
    for name, value in vars(import_torch().nn.Module()).items():
        vars(conv).setdefault(name, value)
