"""What `cupyx` adds to NumPy and SciPy, where that needs no GPU."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpupickle.backends.cupy.standin.arrays import ndarray, returning_cupy
from gpupickle.redirecting.host import Handle, ignore


class NoEffect(Handle, contextlib.ContextDecorator):
    """A block or a decorator that only profiles or tunes what a GPU does."""

    __enter__ = __exit__ = ignore


class Timings(NamedTuple):
    """What `benchmark` returns, in seconds."""

    name: str
    cpu_times: Any

    @property
    def gpu_times(self) -> Any:
        return self.cpu_times[None]

    def to_str(self, show_gpu: bool = False) -> str:
        times = 1e6 * self.cpu_times
        return f"{self.name}: CPU: {times.mean():.3f} us +/- {times.std():.3f} us"

    def __repr__(self) -> str:
        return self.to_str()


def benchmark(
    func: Callable[..., Any],
    args: Any = (),
    kwargs: Any = None,
    n_repeat: int = 10_000,
    *,
    name: str | None = None,
    n_warmup: int = 10,
    max_duration: float = math.inf,
    devices: Any = None,
) -> Timings:
    for _ in range(n_warmup):
        func(*args, **kwargs or {})
    marks = [time.perf_counter()]
    while len(marks) <= n_repeat and marks[-1] - marks[0] <= max_duration:
        func(*args, **kwargs or {})
        marks.append(time.perf_counter())
    return Timings(name or func.__name__, np.diff(marks))


def _on_host(make_like: Callable[..., Any]) -> Callable[..., Any]:
    def make(
        a: Any, dtype: Any = None, order: Any = "K", subok: Any = None, shape: Any = None
    ) -> Any:
        return make_like(np.asarray(a), dtype, order, shape=shape)

    return make


class _PlanCache(Handle):
    """It holds nothing, since the CPU's transforms are not planned."""

    clear = set_size = set_memsize = show_info = ignore

    def get_size(self) -> int:
        return 0

    get_memsize = get_curr_size = get_curr_memsize = get_size


FFT_CONFIG = {
    **dict.fromkeys(["clear_plan_cache", "show_plan_cache_info", "set_cufft_gpus"], ignore),
    **dict.fromkeys(["set_plan_cache_size", "set_plan_cache_max_memsize"], ignore),
    **dict.fromkeys(["get_plan_cache_size", "get_plan_cache_max_memsize"], int),
    "get_plan_cache": _PlanCache,
    "enable_nd_planning": True,
    "use_multi_gpus": False,
}
MODULES: dict[str, dict[str, Any]] = {
    "cupyx": {
        **{name: getattr(ndarray, name) for name in ("scatter_add", "scatter_max", "scatter_min")},
        **dict.fromkeys(["errstate", "allow_synchronize"], NoEffect),
        **dict.fromkeys(["geterr", "seterr"], lambda **options: {}),
        "rsqrt": returning_cupy(lambda x: 1 / np.sqrt(x)),
        "empty_pinned": np.empty,
        "zeros_pinned": np.zeros,
        "empty_like_pinned": _on_host(np.empty_like),
        "zeros_like_pinned": _on_host(np.zeros_like),
    },
    "cupyx.linalg": {"invh": returning_cupy(np.linalg.inv)},
    "cupyx.optimizing": {"optimize": NoEffect},
    "cupyx.profiler": {"benchmark": benchmark, "time_range": NoEffect, "profile": NoEffect},
    "cupyx.time": {"repeat": benchmark},
    "cupyx.scipy.fft": {"get_fft_plan": NoEffect},
    "cupyx.scipy.fftpack": {"get_fft_plan": NoEffect},
    "cupyx.scipy.linalg": {"kron": returning_cupy(np.kron)},
    "cupy.fft.config": FFT_CONFIG,
}
