"""Redirect `torch.cuda.FloatTensor` and its like."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from gpupickle.backends.torch.redirect.devices import gpu, has_cuda
from gpupickle.backends.torch.redirect.transfers import (
    Process,
    arrive,
    destination,
    like,
    passes_for_cuda,
)
from gpupickle.redirecting.aliases import Aliases
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.redirecting.scope import is_redirecting


class _TensorType(str):
    """Stands in for a CUDA tensor type, which is compiled and cannot be patched.

    Code may keep one after the scope. It is the type's name, since torch takes that for the type.
    """

    real: Any

    def __call__(self, *args: Any, device: Any = None, **options: Any) -> Any:
        if not is_redirecting():
            return self.real(*args, device=device, **options)
        target = gpu(device)
        if target.type == "cuda":
            return self.real(*args, device=target, **options)
        args = tuple(
            each.cpu() if torch.is_tensor(each) and not each.is_cpu else each for each in args
        )
        return on_host(self)(*args, **options).to(target)

    def __instancecheck__(self, obj: Any) -> bool:
        return isinstance(obj, on_host(self) if passes_for_cuda(obj) else self.real)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return getattr(self.real, name)

    def __eq__(self, other: object) -> bool:
        return other is self.real or str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __or__(self, other: Any) -> Any:  # in an annotation
        return self.real | (other.real if isinstance(other, _TensorType) else other)

    __ror__ = __or__

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (str(self),)


def _stand_in(real: Any) -> _TensorType:
    stand_in = _TensorType(f"{real.__module__}.{real.__name__}")
    stand_in.real = real
    return stand_in


_STAND_INS = {real: _stand_in(real) for real in torch._tensor_classes if real.is_cuda}
_ON_HOST: dict[Any, Any] = {
    name: pkgutil.resolve_name(name.replace(".cuda", "")) for name in _STAND_INS.values()
}
_ALIASES = Aliases(_STAND_INS)


def install(patcher: RedirectPatcher) -> None:
    # torch's own names for them are among the aliases.
    patcher.briefly(lambda: _ALIASES.replaced(_STAND_INS.__getitem__))
    patcher.wrap_everywhere(torch, "set_default_tensor_type", _set_default_tensor_type)


def on_host(kind: Any) -> Any:
    """The CPU's type for a CUDA tensor type or its name, and None for anything else."""
    return _ON_HOST.get(kind if isinstance(kind, str) else _STAND_INS.get(kind))


def _set_default_tensor_type(original: Callable[[Any], None], t: Any) -> None:
    Process.default_device = "cpu" if on_host(t) is None else destination("cuda")
    if on_host(t) is None or has_cuda():
        original(t)
        return
    original(on_host(t))
    if gpu().type != "cpu":
        torch.set_default_device(gpu())


def _type(
    original: Callable[..., Any], tensor: Any, dtype: Any = None, *args: Any, **options: Any
) -> Any:
    host_type = on_host(dtype)
    if host_type is None or (gpu() == torch.device("cuda") and not tensor.is_cuda):
        result = original(tensor, dtype, *args, **options)
        if dtype is None:  # the type's name, which agrees with `is_cuda`
            return result.replace("torch.", "torch.cuda.") if passes_for_cuda(tensor) else result
        return (
            like(tensor, result)
            if isinstance(dtype, torch.dtype)
            else arrive(tensor, result, "cpu")
        )
    result = tensor.to(tensor.device if tensor.is_cuda else gpu(), host_type.dtype)
    return arrive(tensor, result, destination("cuda"))


MOVES = {torch.Tensor.type: _type}
