"""Redirect the functions and classes of `torch.cuda`, and their twins for any accelerator."""

import collections
import contextlib
import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from gpupickle.arrays.library import stands_for
from gpupickle.backends.torch.redirect import generators
from gpupickle.backends.torch.redirect.devices import (
    TORCH,
    current_gpu,
    gpu,
    has_cuda,
    is_pretending,
    name_of,
    set_current_gpu,
)
from gpupickle.errors import NeedsGPUError
from gpupickle.patching import caller
from gpupickle.redirecting.host import CAPABILITY, Event, Stream, ignore, memory_size
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.redirecting.workers import count_of_none

Function = Callable[..., Any]

_TRACK_STREAMS = ("torch._dynamo.variables.streams", "torch._functorch._aot_autograd.streams")


def _synchronize() -> None:
    if gpu().type != "cpu":
        getattr(torch, gpu().type).synchronize()


class _Event(Event):
    def record(self, stream: Any = None) -> None:
        _synchronize()
        super().record()


def _properties() -> Any:
    return SimpleNamespace(
        name=gpu().type,
        total_memory=memory_size(),
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        multi_processor_count=os.cpu_count(),
    )


def _seed(original: Function, seed: int) -> None:
    """Seed the kind of GPU that stands for CUDA. The pretended one follows CUDA's own seeds."""
    # `torch.manual_seed` seeds them all, and must not start the driver by looking for GPUs.
    if caller() == "torch.random" or gpu().type in ("cpu", "cuda"):
        original(seed)
    else:
        getattr(torch, gpu().type).manual_seed(seed)


def _apply_in_turn(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
    arguments = (each if isinstance(each, tuple | list) else [each] for each in inputs)
    calls = zip(modules, arguments, kwargs_tup or [{}] * len(modules), strict=True)
    return [module(*args, **kwargs) for module, args, kwargs in calls]


def _gather(outputs: Any, target_device: Any, dim: int = 0) -> Any:
    return outputs[0] if len(outputs) == 1 else torch.cat(list(outputs), dim)


def _refuse_graph(*args: Any, **kwargs: Any) -> None:
    raise NeedsGPUError.of("a CUDA graph")


# Each patch adds to the cost of a model's call, so a function that only calls one of these, as
# `memory_allocated` and `get_device_name` do, is not listed.

# The functions whose first argument is a device, and what each gives where that is not CUDA.
_OF_A_DEVICE: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(["reset_peak_memory_stats", "reset_accumulated_memory_stats"], ignore),
    **dict.fromkeys(["current_stream", "default_stream"], Stream),
    "synchronize": _synchronize,
    "get_device_properties": _properties,
    "mem_get_info": lambda: (memory_size(), memory_size()),
    "memory_stats": lambda: collections.defaultdict(int),
    "memory_summary": str,
    "utilization": int,
    "get_rng_state": generators.get_rng_state,
}

# The same for the compiled functions beneath `torch.accelerator`, which take a device's number.
_OF_AN_ACCELERATOR: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(["resetPeakStats", "resetAccumulatedStats"], ignore),
    **dict.fromkeys(["exchangeDevice", "maybeExchangeDevice"], int),
    "getStream": Stream,
    "synchronizeDevice": _synchronize,
    "getMemoryInfo": _OF_A_DEVICE["mem_get_info"],
    "getDeviceStats": dict,
    "getDefaultGenerator": generators.generator,
}

# What is called in place of the other functions, where there is no CUDA.
_WITHOUT_CUDA: dict[str, Function] = {
    **dict.fromkeys(["init", "ipc_collect", "set_stream"], ignore),
    "set_per_process_memory_fraction": ignore,
    "initial_seed": generators.initial_seed,
    "set_rng_state": generators.set_rng_state,
    "current_device": current_gpu,
    "stream": lambda stream: contextlib.nullcontext(),
    "is_bf16_supported": lambda *args, **kwargs: True,
    "is_current_stream_capturing": bool,
    "make_graphed_callables": lambda callables, *args, **kwargs: callables,
}

# The same for other parts of torch.
_ELSEWHERE: list[tuple[Any, str, Function]] = [
    (torch.cuda.nvtx, "range_push", ignore),
    (torch.cuda.nvtx, "range_pop", ignore),
    (torch.cuda.nvtx, "mark", ignore),
    (torch.cuda.Event, "__new__", _Event),
    (torch.cuda.CUDAGraph, "__new__", _refuse_graph),
    (torch.Tensor, "record_stream", ignore),
    (torch._C, "_accelerator_getDeviceIndex", current_gpu),
    (torch._C, "_accelerator_setStream", ignore),
    (torch._C, "_accelerator_emptyHostCache", ignore),
    # The steps of `DataParallel`, as they would be for one device.
    (torch.nn.parallel, "replicate", lambda network, *args, **kwargs: [network]),
    (torch.nn.parallel, "scatter", lambda inputs, *args, **kwargs: [inputs]),
    (torch.nn.parallel, "parallel_apply", _apply_in_turn),
    (torch.nn.parallel, "gather", _gather),
]


def _of_a_device(
    instead: Callable[[], Any], original: Function, /, *args: Any, **options: Any
) -> Any:
    target = gpu(args[0] if args else options.pop("device", None))
    if target.type != "cuda":
        return instead()
    return original(_numbered(target), *args[1:], **options)


def _set_device(original: Function, /, device: Any) -> None:
    _of_a_device(partial(set_current_gpu, device), original, device)


def _numbered(device: Any) -> Any:
    return torch.cuda.current_device() if device.index is None else device.index


def _without_cuda(instead: Function, original: Function, /, *args: Any, **options: Any) -> Any:
    return (original if has_cuda() else instead)(*args, **options)


def _start_cuda(original: Function) -> None:
    """Every use of CUDA that nothing has redirected comes to this."""
    if not torch.cuda.is_initialized() and not TORCH.has("cuda:0"):
        raise NeedsGPUError.of("this use of torch.cuda")
    original()


def _allow_plain_attention(original: Function, is_allowed: bool) -> None:
    """It is the one backend that every device has, for any arguments."""
    original(is_allowed or not has_cuda())


def _is_available(original: Function) -> Any:
    return original() or is_pretending()


def _has_accelerator(original: Function) -> Any:
    """The compiler keeps track of a GPU's streams, and cannot do so with those of the host."""
    if caller() in _TRACK_STREAMS and gpu().type == "cpu":
        return False
    return _is_available(original)


def _device_count(original: Function) -> Any:
    if count := original():
        return count
    if is_pretending():  # each of a launcher's workers expects a GPU of its own
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return count_of_none()


def _current_accelerator(original: Function, /, *args: Any, **options: Any) -> Any:
    return original(*args, **options) or (torch.device("cuda") if is_pretending() else None)


def _any_stream(original: Function, /, *args: Any, **options: Any) -> Any:
    if "stream_id" in options or len(args) == 3:  # which names one that exists
        return original(*args, **options)
    return _on_accelerator(Stream, original, *args, **options)


def _on_accelerator(
    instead: Function, original: Function, /, device: Any = None, *args: Any, **options: Any
) -> Any:
    """Make a `torch.Stream` or a `torch.Event`, which by default is for the accelerator."""
    target = gpu(device)
    if target.type == "cpu" and (device is None or name_of(device) or stands_for(device)):
        return instead()
    return original(target, *args, **options)


def _init_device_context(original: Function, context: Any, device: Any) -> None:
    target = gpu(device)
    original(context, _numbered(target) if target.type == "cuda" else -1)  # -1 does nothing


def _switch_device(original: Function, context: Any, *error: Any) -> Any:
    """A build of torch without CUDA refuses even to do nothing."""
    return None if context.idx < 0 else original(context, *error)


def _new_stream(
    original: Function, cls: type, device: Any = None, *args: Any, **options: Any
) -> Any:
    if gpu(device).type != "cuda":
        return Stream()
    return original(cls, device, *args, **options)  # which enters `torch.cuda.device(device)`


_ACCELERATOR = getattr(torch, "accelerator", None)
_INSTEAD = [(torch.cuda, name, each) for name, each in _WITHOUT_CUDA.items()] + _ELSEWHERE
_PATCHES: list[tuple[Any, str, Function]] = [
    *((torch.cuda, name, partial(_of_a_device, each)) for name, each in _OF_A_DEVICE.items()),
    *(
        (torch._C, f"_accelerator_{name}", partial(_of_a_device, each))
        for name, each in _OF_AN_ACCELERATOR.items()
    ),
    *((owner, name, partial(_without_cuda, each)) for owner, name, each in _INSTEAD),
    (_ACCELERATOR, "is_available", _has_accelerator),
    (_ACCELERATOR, "device_count", _device_count),
    (_ACCELERATOR, "current_accelerator", _current_accelerator),
    (torch.cuda, "set_device", _set_device),
    (torch._C, "_accelerator_setDeviceIndex", _set_device),
    (torch._C, "_set_sdp_use_math", _allow_plain_attention),
    (torch.cuda, "_lazy_init", _start_cuda),
    (torch.cuda, "manual_seed", _seed),
    (torch.cuda, "manual_seed_all", _seed),
    (torch.cuda, "is_available", _is_available),
    (torch.cuda, "device_count", _device_count),
    (torch.cuda.device, "__init__", _init_device_context),
    (torch.cuda.device, "__enter__", _switch_device),
    (torch.cuda.device, "__exit__", _switch_device),
    (torch.cuda.Stream, "__new__", _new_stream),
]


def install(patcher: RedirectPatcher) -> None:
    for owner, name, wrapper in _PATCHES:
        if hasattr(owner, name):  # older versions of torch lack some
            patcher.wrap_everywhere(owner, name, wrapper)
    patcher.wrap_briefly(torch, "Stream", _any_stream)
    patcher.wrap_briefly(torch, "Event", partial(_on_accelerator, _Event))
