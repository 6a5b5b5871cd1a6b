"""Where each of torch's ways to name a device leads."""

import functools
import inspect
import numbers
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpupickle.arrays.library import ACCELERATORS, kind_of
from gpupickle.backends.torch.storage import Torch, host_device
from gpupickle.patching import PLUMBING, REDIRECTION
from gpupickle.redirecting.scope import is_redirecting, pretends, target_of

PLUMBING.add(__name__.rpartition(".")[0])

TORCH = Torch()

# What code makes of the index of a tensor that is on the CPU: `f"cuda:{x.get_device()}"`.
_NO_INDEX = re.compile(r":(-1|None)$")
# These have a path for the CPU, and if deceived would go on to use what only a real GPU has.
_TOLD_THE_TRUTH = (
    *("torch", "torchvision", "triton", "transformers", "accelerate", "kernels"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
)
_CURRENT: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # by redirection


def name_of(device: Any) -> str | None:
    """The name of the accelerator that a value asks for, or None if it asks for none."""
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        device = f"cuda:{device}"
    if not isinstance(device, str | torch.device):
        return None
    text = device if isinstance(device, str) else str(device)  # `str` of an enum is not its value
    name = _NO_INDEX.sub("", text)
    kind, colon, index = name.partition(":")
    return kind + colon + index if kind in ACCELERATORS and (index.isdigit() or not colon) else None


def moved(device: Any) -> Any:
    """The device that a request gets. What is not to be redirected is returned as it is."""
    name = name_of(device)
    if name is None or not is_redirecting():
        return device
    target = target_of(name, TORCH)
    if target == "cpu" and not torch.compiler.is_dynamo_compiling():  # which traces this
        return host_device(name)
    return device if target in (device, str(device)) else torch.device(target)


def gpu(device: Any = None) -> Any:
    """The same where torch expects a CUDA device, so that None means the current one."""
    target = moved("cuda" if device is None else device)
    return target if isinstance(target, torch.device) else torch.device(target)


def has_cuda() -> bool:
    """Whether a request for CUDA gets it."""
    return kind_of(target_of("cuda", TORCH)) == "cuda"


def current_gpu() -> int:
    """The number of the pretended GPU that a bare "cuda" means."""
    return _CURRENT.get(REDIRECTION.get(), 0) if _CURRENT and is_redirecting() else 0


def set_current_gpu(device: Any) -> None:
    if index := (name_of(device) or "").partition(":")[2]:
        _CURRENT[REDIRECTION.get()] = int(index)


def is_pretending() -> bool:
    return pretends(except_to=_TOLD_THE_TRUTH)


def named(names: str) -> set[Any]:
    """The functions and the methods of tensors that have these names, in this version of torch."""
    owners = torch, torch.Tensor, torch.nn.functional, torch.nn.init, torch.linalg, torch.special
    found = (inspect.getattr_static(o, name, None) for o in owners for name in names.split())
    return set(filter(inspect.isroutine, found))


def with_arguments(change: Callable[[dict[str, Any]], None]) -> Callable[..., Any]:
    """A wrapper that lets `change` edit a call's arguments by name, however they were given."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = _signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        change(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    return wrapper


_signature = functools.lru_cache(maxsize=64)(inspect.signature)
