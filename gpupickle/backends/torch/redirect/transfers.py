"""Give each storage a pretended device, so that a transfer copies where a real one would.

A storage is marked when it is loaded, moved, made or copied. To mark the result of every
operation would cost too much, so a computed tensor has no mark. Once code has used the pretended
GPU, such a tensor is taken to be on `SOME_GPU`. A transfer to a named device then copies it,
which at worst wastes a copy.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._device import _device_constructors

from gpupickle.arrays.library import is_host, normalize, stands_for
from gpupickle.backends.torch.redirect.devices import (
    TORCH,
    current_gpu,
    gpu,
    has_cuda,
    is_pretending,
    moved,
    name_of,
    named,
)
from gpupickle.backends.torch.storage import MARK, host_device
from gpupickle.redirecting.scope import target_of

Function = Callable[..., Any]

SOME_GPU = "gpu"
PINNED = "cpu:pinned"


class Process:
    """What a real GPU would have changed for the whole process."""

    has_used_gpu = False  # until then, code that takes its own CPU path is left as it is
    default_device = "cpu"  # which a default tensor type sets


def uses_pretended_gpu() -> bool:
    return Process.has_used_gpu and target_of("cuda", TORCH) == "cpu"


# Marks


def _storage(tensor: Any) -> Any:
    """A tensor's storage, or None if it has none, as a sparse one or one within `vmap`."""
    if not isinstance(tensor, torch.Tensor) or torch.compiler.is_dynamo_compiling():
        return None
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        return tensor.untyped_storage()
    return None


def mark_of(tensor: Any) -> str | None:
    return getattr(_storage(tensor), MARK, None)


def marked(tensor: Any, device: str) -> Any:
    """Give a tensor's storage a pretended device, unless it has one, and return the tensor."""
    if (storage := _storage(tensor)) is not None:
        vars(storage).setdefault(MARK, device)
    return tensor


def where(tensor: Any) -> str:
    """The pretended device of a tensor that is really on the host."""
    return mark_of(tensor) or (SOME_GPU if uses_pretended_gpu() else "cpu")


def destination(device: Any) -> str:
    """The pretended device for a `device=` that has led to the host, or for none."""
    if device is None:
        return Process.default_device
    name = stands_for(moved(device))
    if name:
        Process.has_used_gpu = True
    return name or "cpu"


def count_as_on_gpu(module: Any) -> None:
    """Take a module's own weights to be on the first GPU, unless they came from another."""
    if target_of("cuda", TORCH) == "cpu":
        Process.has_used_gpu = True
        for kind in "_parameters", "_buffers":
            for weight in vars(module).get(kind, {}).values():
                storage = _storage(weight)
                if storage is not None and is_host(getattr(storage, MARK, "cpu")):
                    setattr(storage, MARK, "cuda:0")


# Transfers


def _is_there(source: str, target: str) -> bool:
    """Whether what is on one pretended device needs no copy to be on another."""
    if is_host(source) or is_host(target):
        return is_host(source) and is_host(target)
    # "cuda" is whichever GPU is current, which for a model is the one that it is on.
    return target == SOME_GPU or (source != SOME_GPU and target in (source, "cuda"))


def arrive(tensor: Any, result: Any, target: str) -> Any:
    """Finish a transfer to a pretended device, for which torch has given `result`."""
    if not (tensor.is_cpu and result.is_cpu):  # a real one
        return result
    source = where(tensor)
    if not _is_there(source, target):
        return marked(tensor.to(copy=True) if result is tensor else result, _numbered(target))
    return result if result is tensor else marked(result, _unpinned(source))


def _numbered(device: str) -> str:
    if device == "cuda":
        return f"cuda:{current_gpu()}"
    return device if device == SOME_GPU else normalize(device)


def _unpinned(device: str) -> str:
    return "cpu" if device == PINNED else device


def _transfer(tensor: Any, result: Any, device: Any) -> Any:
    """The same for a `device=`. Two GPUs that lead to one real GPU are still two."""
    name = name_of(device)
    if torch.compiler.is_dynamo_compiling():  # which sees no marks, and drops a needless copy
        return result.clone() if name and result is tensor and tensor.is_cpu else result
    if result.is_cpu or name is None or ":" not in name:
        return arrive(tensor, result, destination(device))
    if result is tensor and mark_of(tensor) not in (None, name) and moved(device) is not device:
        result = tensor.to(copy=True)
    return result if result is tensor else marked(result, name)


def _to(original: Function, tensor: Any, /, *args: Any, **options: Any) -> Any:
    result = original(tensor, *map(moved, args[:1]), *args[1:], **moved_options(options))
    device = options.get("device", args[0] if args else None)
    if device is None or isinstance(device, torch.dtype):
        return like(tensor, result)
    if isinstance(device, torch.Tensor):
        return arrive(tensor, result, where(device))
    return _transfer(tensor, result, device)


def _cuda(
    original: Function, tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any
) -> Any:
    non_blocking = options.pop("async", non_blocking)
    if (target := gpu(device)).type == "cuda":
        result = original(tensor, target, non_blocking, **options)
    else:
        result = tensor.to(target, non_blocking=non_blocking and tensor.is_cpu, **options)
    return _transfer(tensor, result, "cuda" if device is None else device)


def _cpu(original: Function, tensor: Any, /, **options: Any) -> Any:
    return arrive(tensor, original(tensor, **options), "cpu")


def _type_as(original: Function, tensor: Any, other: Any) -> Any:
    return arrive(tensor, original(tensor, other), where(other))


def _parse_to(original: Function, /, *args: Any, **options: Any) -> Any:
    """Read the arguments of `Module.to`, which passes the device on to each tensor."""
    device, *rest = original(*map(moved, args[:1]), *args[1:], **moved_options(options))
    asked = options.get("device", args[0] if args else None)
    asked = _device_of(torch.Tensor.device.__get__, asked) if torch.is_tensor(asked) else asked
    name = stands_for(moved(asked))
    return host_device(name) if name else device, *rest


def _pin_memory(original: Function, tensor: Any, /, *args: Any, **options: Any) -> Any:
    if has_cuda():
        return original(tensor, *args, **options)
    return tensor if mark_of(tensor) == PINNED else marked(tensor.to(copy=True), PINNED)


def _as_tensor(original: Function, /, *args: Any, **options: Any) -> Any:
    """Share the memory of a tensor or an array only if it is on the device that is asked for."""
    if len(args) == 3:
        options["device"] = args[2]
        args = args[:2]
    data = next(iter(args), options.get("data", options.get("obj")))
    result, device = original(*args, **moved_options(options)), options.get("device")
    if isinstance(data, torch.Tensor):
        return like(data, result) if device is None else _transfer(data, result, device)
    if not result.is_cpu:
        return result
    source = stands_for(getattr(data, "device", None)) or "cpu"  # that of a stand-in for CuPy
    target = source if device is None else destination(device)
    if _is_there(source, target):
        return marked(result, source)
    may_share = isinstance(data, np.ndarray) or original is torch.asarray
    return marked(result.clone() if may_share else result, _numbered(target))


def from_dlpack(original: Function, ext_tensor: Any, *args: Any, **options: Any) -> Any:
    result = original(ext_tensor, *args, **options)
    source = stands_for(getattr(ext_tensor, "device", None))
    return marked(result, source) if source else result


# New tensors


def moved_options(options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if "device" in options:
        options["device"] = moved(options["device"])
    if options.get("pin_memory") and not has_cuda():
        options["pin_memory"] = False
    return options


def make(original: Function, /, *args: Any, **options: Any) -> Any:
    """Call a function that makes a tensor, on the device that it is given or on the default one."""
    result = original(*args, **moved_options(options))
    if not isinstance(result, torch.Tensor) or not result.is_cpu:
        return result
    device = PINNED if options.get("pin_memory") else destination(options.get("device"))
    return marked(result, _numbered(device))


def _make_like(original: Function, /, *args: Any, **options: Any) -> Any:
    """The same for one that by default makes it beside its first argument."""
    if not args or options.get("device") is not None or options.get("pin_memory"):
        return make(original, *args, **options)
    return like(args[0], original(*args, **options))


def like(tensor: Any, result: Any) -> Any:
    if result is tensor or not isinstance(result, torch.Tensor) or not result.is_cpu:
        return result
    return marked(result, _unpinned(where(tensor)))


# Queries


def _device(original: Function, /, *args: Any, **options: Any) -> Any:
    """A device stays the name that it is, but is made even from what a CPU gives for an index."""
    if len(args) == 1 and (name := stands_for(args[0])):
        return host_device(name)
    try:
        return original(*args, **options)
    except RuntimeError:
        name = name_of(args[0] if len(args) == 1 else ":".join(map(str, args)))
        if name is None:
            raise
        return original(name)


def _device_of(original: Function, tensor: Any) -> Any:
    """The real device, as an object that tells ``x.to(y.device)`` the pretended one."""
    device = original(tensor)
    if device.type != "cpu":
        return device
    return device if is_host(name := where(tensor)) else host_device(name)


def passes_for_cuda(tensor: Any) -> bool:
    """Whether the code that is asking is to be told that a tensor is on a GPU, which it is not."""
    return is_pretending() and not has_cuda() and not is_host(mark_of(tensor) or SOME_GPU)


def _is_cuda(original: Function, tensor: Any) -> Any:
    return original(tensor) or passes_for_cuda(tensor)


def _get_device(original: Function, tensor: Any) -> Any:
    if not passes_for_cuda(tensor):
        return original(tensor)
    return int((mark_of(tensor) or "").partition(":")[2] or current_gpu())


def _is_pinned(original: Function, tensor: Any, /, *args: Any, **options: Any) -> Any:
    return mark_of(tensor) == PINNED or original(tensor, *args, **options)


_LIKE = """
    clone __deepcopy__ half bfloat16 float double byte char short int long bool
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new new_empty new_zeros new_ones new_full new_tensor
"""
HANDLERS: dict[Any, Function] = {
    **dict.fromkeys(_device_constructors(), make),
    **dict.fromkeys(named(_LIKE), _make_like),
    torch.as_tensor: _as_tensor,
    torch.asarray: _as_tensor,
    torch.Tensor.cpu: _cpu,
    torch.Tensor.type_as: _type_as,
    torch.Tensor.device.__get__: _device_of,
    torch.Tensor.is_pinned: _is_pinned,
}
# Those without which a request for a GPU would fail.
MOVES: dict[Any, Function] = {
    torch.Tensor.to: _to,
    torch.Tensor.cuda: _cuda,
    torch.Tensor.pin_memory: _pin_memory,
    torch._C._nn._parse_to: _parse_to,
    torch.device: _device,
    torch.Tensor.is_cuda.__get__: _is_cuda,
    torch.Tensor.get_device: _get_device,
    torch.get_device: _get_device,
}
