"""What `redirect()` changes in Triton: launches, tuning and the driver.

Triton's own switch for its interpreter acts as each kernel is defined, and for good. So a kernel
stays what it is, and each launch is looked at instead.
"""

import copy
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from gpupickle.arrays.library import kind_of
from gpupickle.errors import NeedsGPUError
from gpupickle.imports import imported, ours
from gpupickle.patching import PLUMBING, caller
from gpupickle.redirecting.host import CAPABILITY, ignore
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.redirecting.scope import constant_to_compiler, pretends, target_of
from gpupickle.registry import BACKENDS, library_named

Function = Callable[..., Any]

PLUMBING.add(__name__.rpartition(".")[0])

_WARP = 32


class ConfigRefusedError(AssertionError):
    """A kernel's `static_assert` has failed, which makes a tuner go on to its next config."""


@BACKENDS.add("redirect", "triton")
def install(patcher: RedirectPatcher) -> None:
    # Not every module of this name is a whole Triton, and torch imports it unasked.
    if kernel := imported("triton.runtime.jit", "JITFunction"):
        patcher.wrap(kernel, "run", _without_gpu(_run))
        patcher.wrap(imported("triton.runtime.autotuner", "Autotuner"), "run", _without_gpu(_tune))
    if type(active := imported("triton.runtime.driver", "DriverConfig.active")) is property:
        patcher.wrap_everywhere(active, "fget", _active_driver)


def _device() -> str:
    """Where the tensors are that a kernel is given."""
    library: Any = library_named("torch")
    return target_of("cuda", library)


def _is_interpreted() -> bool:
    return kind_of(_device()) in ("cpu", "mps")


def _without_gpu(instead: Function) -> Function:
    def choose(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if _is_interpreted():
            return instead(original, *args, **kwargs)
        return original(*args, **kwargs)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _may_be_compiling():
            return choose(*args, **kwargs)
        import torch

        return torch.compiler.disable(choose)(*args, **kwargs)  # which cannot follow it

    return wrapper


@constant_to_compiler  # which would go through `sys.modules`, adding to it
def _may_be_compiling() -> bool:
    return "torch._dynamo" in sys.modules


class _NotCompiled:
    """What a launch returns in place of the compiled kernel."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NeedsGPUError.of(f"the {name} of a compiled Triton kernel")


def _run(
    original: Function, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    if not warmup:
        ours("backends.triton.interpreting.launch")(kernel, grid, args, kwargs)
    return _NotCompiled()


def _tune(original: Function, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Use the first config that will do. Timings here say nothing, so the tuner keeps none."""
    trial = copy.copy(tuner)
    trial.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = trial.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    for config in configs or tuner.configs:
        trial.configs, tuner.best_config = [config], config
        try:
            return original(trial, *args, **kwargs)
        except ConfigRefusedError as error:
            refusal = error
    raise refusal


def _active_driver(original: Function, config: Any) -> Any:
    asker = caller()
    is_probe = asker.partition(".")[0] in ("torch", "triton") and asker != "triton.testing"
    return original(config) if is_probe or not _is_interpreted() else _DRIVER


def _target() -> Any:
    """Code asks for this to find out whether there is a GPU."""
    if not pretends():
        raise NeedsGPUError(
            "Triton has no active driver, since there is no GPU. For code that insists on one, "
            "pass pretend_gpu=True or --pretend-gpu"
        )
    major, minor = CAPABILITY
    return imported("triton.backends.compiler", "GPUTarget")("cuda", 10 * major + minor, _WARP)


def _properties(device: Any) -> dict[str, Any]:
    """Those by which code sizes its launches, as the pretended capability has them."""
    return {
        "multiprocessor_count": os.cpu_count(),
        "max_shared_mem": 96 << 10,
        "max_num_regs": 64 << 10,
        "warpSize": _WARP,
    }


_DRIVER = SimpleNamespace(
    get_current_target=_target,
    get_active_torch_device=lambda: sys.modules["torch"].device("cuda", 0),
    get_device_interface=lambda: sys.modules["torch"].cuda,
    get_current_device=int,
    get_current_stream=lambda device=None: 0,
    get_empty_cache_for_benchmark=ignore,
    clear_cache=ignore,
    utils=SimpleNamespace(get_device_properties=_properties),
)
