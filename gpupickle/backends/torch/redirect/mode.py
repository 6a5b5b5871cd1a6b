"""Redirect the operations on tensors, all of which a `TorchFunctionMode` is shown."""

from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode,
    _get_current_function_mode_stack,
)
from torch.utils._pytree import tree_flatten, tree_map_only

from gpupickle.backends.torch.redirect.devices import gpu, has_cuda, is_pretending, moved, name_of
from gpupickle.backends.torch.redirect.tensor_types import on_host
from gpupickle.redirecting.scope import RedirectPatcher

Function = Callable[..., Any]

_HALVES = {torch.float16, torch.bfloat16}


def install(patcher: RedirectPatcher) -> None:
    patcher.on_each_thread(_enter_mode, _leave_mode)
    patcher.replace([(torch.nn.functional, "handle_torch_function", handle_torch_function)])
    patcher.wrap(torch.overrides, "has_torch_function", _has_torch_function)
    _register_builtin(torch.overrides.has_torch_function, "aten::has_torch_function")
    if hasattr(torch.autograd, "_engine_run_backward"):  # from torch 2.3
        patcher.wrap(torch.autograd, "_engine_run_backward", _run_backward)


class _Mode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _HANDLERS:
            return _HANDLERS[function](function, *args, **kwargs or {})
        if kwargs and ("device" in kwargs or "pin_memory" in kwargs):
            kwargs = _moved_options(kwargs)
        try:
            return function(*args, **kwargs) if kwargs else function(*args)
        except RuntimeError:
            if not _needs_autocast(function, (args, kwargs)):
                raise
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs or {}))
        return function(*args, **kwargs)


_MODE = _Mode()


def _enter_mode() -> None:
    torch._C._push_on_torch_function_stack(_MODE)


def _leave_mode() -> None:
    """Unlike torch's own `with`, this leaves alone a mode that was entered later and is open."""
    modes = [torch._C._pop_torch_function_stack() for _ in _get_current_function_mode_stack()]
    if _MODE in modes:
        modes.remove(_MODE)
    for mode in reversed(modes):
        torch._C._push_on_torch_function_stack(mode)


def handle_torch_function(function: Function, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what torch's function of this name does for our mode, without its search for others.

    That takes a quarter off what the mode adds to a small transformer.
    """
    if not torch._C._is_torch_function_mode_enabled() or _get_current_function_mode() is not _MODE:
        return torch.overrides.handle_torch_function(function, tensors, *args, **kwargs)
    torch._C._pop_torch_function_stack()
    try:
        return _MODE.__torch_function__(function, (), args, kwargs)
    finally:
        torch._C._push_on_torch_function_stack(_MODE)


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


def _moved_options(options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if "device" in options:
        options["device"] = moved(options["device"])
    if options.get("pin_memory") and not has_cuda():
        options["pin_memory"] = False
    return options


def _needs_autocast(function: Function, arguments: Any) -> bool:
    """Whether an operation mixes precisions, as the autocast that it is in would have let it."""
    torch.autocast_increment_nesting()
    in_autocast = torch.autocast_decrement_nesting() > 0
    if not in_autocast or has_cuda() or getattr(function, "__name__", "_").endswith("_"):
        return False
    dtypes = {each.dtype for each in tree_flatten(arguments)[0] if torch.is_tensor(each)}
    return torch.float32 in dtypes and bool(dtypes & _HALVES)


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _cuda(
    original: Function, tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any
) -> Any:
    non_blocking = options.pop("async", non_blocking)
    target = gpu(device)
    if target.type == "cuda":
        return original(tensor, target, non_blocking, **options)
    return tensor.to(target, non_blocking=non_blocking and tensor.is_cpu, **options)


def _to(original: Function, tensor: Any, /, *args: Any, **options: Any) -> Any:
    return original(tensor, *map(moved, args[:1]), *args[1:], **_moved_options(options))


def _parse_to(original: Function, /, *args: Any, **options: Any) -> Any:
    return original(*map(moved, args[:1]), *args[1:], **_moved_options(options))


def _type(original: Function, tensor: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    host_type = on_host(dtype)
    if host_type is None or (gpu() == torch.device("cuda") and not tensor.is_cuda):
        return original(tensor, dtype, *args, **options)
    return tensor.to(tensor.device if tensor.is_cuda else gpu(), host_type.dtype)


def _pin_memory(original: Function, tensor: Any, *args: Any, **options: Any) -> Any:
    return original(tensor, *args, **options) if has_cuda() else tensor


def _device(original: Function, /, *args: Any, **options: Any) -> Any:
    """A device stays the name that it is, but is made even from what a CPU gives for an index."""
    try:
        return original(*args, **options)
    except RuntimeError:
        name = name_of(args[0] if len(args) == 1 else ":".join(map(str, args)))
        if name is None:
            raise
        return original(name)


def _is_cuda(original: Function, tensor: Any) -> Any:
    return original(tensor) or (is_pretending() and not has_cuda())


def _get_device(original: Function, tensor: Any) -> Any:
    return max(original(tensor), 0) if is_pretending() and not has_cuda() else original(tensor)


_HANDLERS: dict[Any, Function] = {
    torch.Tensor.cuda: _cuda,
    torch.Tensor.to: _to,
    torch.Tensor.type: _type,
    torch.Tensor.pin_memory: _pin_memory,
    torch.Tensor.is_cuda.__get__: _is_cuda,
    torch.Tensor.get_device: _get_device,
    torch.get_device: _get_device,
    torch.device: _device,
    torch._C._nn._parse_to: _parse_to,
}
