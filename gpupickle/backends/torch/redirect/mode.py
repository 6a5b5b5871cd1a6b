"""Redirect the operations on tensors, all of which a `TorchFunctionMode` is shown."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _is_torch_function_mode_enabled,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
)
from torch.utils._device import DeviceContext, _device_constructors

from gpupickle.backends.torch.redirect import generators, precision, tensor_types, transfers
from gpupickle.redirecting.patcher import RedirectPatcher

Function = Callable[..., Any]


def install(patcher: RedirectPatcher) -> None:
    patcher.on_each_thread(_enter_mode, _leave_mode)
    patcher.replace([(torch.nn.functional, "handle_torch_function", handle_torch_function)])
    patcher.wrap(torch.overrides, "has_torch_function", _has_torch_function)
    _register_builtin(torch.overrides.has_torch_function, "aten::has_torch_function")
    patcher.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    patcher.wrap(DeviceContext, "__torch_function__", _apply_default_device)


_MOVES = {**transfers.MOVES, **tensor_types.MOVES}
_HANDLERS = {**transfers.HANDLERS, **_MOVES}
_HANDLERS |= {
    function: functools.partial(generators.draw, _HANDLERS.get(function, precision.call))
    for function in generators.ALWAYS
}
_SOMETIMES_DRAW, _FOR_HALVES, _FLOAT32 = generators.SOMETIMES, precision.HANDLERS, torch.float32
_WATCHED = {*_HANDLERS, *_SOMETIMES_DRAW, *_FOR_HALVES}


class _Mode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """This runs for every operation, so most must pass through it with no further call."""
        if is_dynamo_compiling():
            return _compiled(function, args, kwargs or {})
        if function in _WATCHED:
            kwargs = kwargs or {}
            if function in _HANDLERS:
                return _HANDLERS[function](function, *args, **kwargs)
            if function in _SOMETIMES_DRAW and _SOMETIMES_DRAW[function](args, kwargs):
                call = _FOR_HALVES.get(function, precision.call)
                return generators.draw(call, function, *args, **kwargs)
            if function in _FOR_HALVES and args and getattr(args[0], "dtype", 0) is not _FLOAT32:
                return _FOR_HALVES[function](function, *args, **kwargs)
        elif kwargs and ("device" in kwargs or "pin_memory" in kwargs):
            return transfers.make(function, *args, **kwargs)
        try:
            return function(*args, **kwargs) if kwargs else function(*args)
        except RuntimeError as error:
            return precision.call_again(error, function, args, kwargs or {})


_MODE = _Mode()


def _compiled(function: Function, args: Any, kwargs: Any) -> Any:
    """Do only the transfers. `torch.compile` traces the mode too, and cannot trace the rest."""
    if function in _MOVES:
        return _MOVES[function](function, *args, **kwargs)
    return function(*args, **transfers.moved_options(kwargs))


def _enter_mode() -> None:
    _push_on_torch_function_stack(_MODE)


def _leave_mode() -> None:
    """Unlike torch's own `with`, this leaves alone a mode that was entered later and is open."""
    later = []
    while _len_torch_function_stack() and (mode := _pop_torch_function_stack()) is not _MODE:
        later.append(mode)
    while later:
        _push_on_torch_function_stack(later.pop())


def handle_torch_function(function: Function, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what torch's function of this name does for our mode, without its search for others.

    That takes a quarter off what the mode adds to a small transformer.
    """
    mode = _pop_torch_function_stack() if _is_torch_function_mode_enabled() else None
    if mode is not _MODE:
        if mode is not None:
            _push_on_torch_function_stack(mode)
        return torch.overrides.handle_torch_function(function, tensors, *args, **kwargs)
    try:
        return _MODE.__torch_function__(function, (), args, kwargs)
    finally:
        _push_on_torch_function_stack(_MODE)


def _has_torch_function(original: Function, tensors: Any) -> Any:
    """Hide the mode from transformers, which would leave their fast path and pad differently."""
    if _get_current_function_mode_stack() != [_MODE]:
        return original(tensors)
    with torch.overrides._pop_mode_temporarily():
        return original(tensors)


def _run_backward(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A mode is off within a call that it handles, but `backward` runs the user's code."""
    _enter_mode()
    try:
        return original(*args, **kwargs)
    finally:
        _leave_mode()


def _apply_default_device(
    original: Function,
    context: Any,
    function: Function,
    types: Any,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    """The default device is filled in after our own mode has had its turn, so it gets another."""
    if function not in _device_constructors() or (kwargs or {}).get("device") is not None:
        return original(context, function, types, args, kwargs)
    options = {**(kwargs or {}), "device": context.device}
    return _MODE.__torch_function__(function, types, args, options)
