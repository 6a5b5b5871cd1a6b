"""CUDA C has no CPU form. Say so where a program would otherwise fail to find a compiler."""

from collections.abc import Callable
from typing import Any

from gpupickle.errors import NeedsCUDACError, NeedsGPUError
from gpupickle.imports import REAL_IMPORT, import_real, ours
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.registry import BACKENDS


@BACKENDS.add("stand_in", "pycuda")
def refuse_pycuda(name: str) -> None:
    """Let it be imported only if it has a GPU."""
    if REAL_IMPORT.get() == "pycuda":
        return
    try:
        import_real("pycuda.driver").init()
    except Exception as error:
        raise NeedsCUDACError.of("PyCUDA, which runs CUDA C,") from error


def install(patcher: RedirectPatcher) -> None:
    """Have torch refuse to build an extension. `load` and `load_inline` both come to this."""
    patcher.wrap_after_import("torch.utils.cpp_extension", {"_jit_compile": _build})


def _build(original: Callable[..., Any], name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    has_cuda_c = any(str(each).endswith((".cu", ".cuh")) for each in sources)
    if has_cuda_c and not ours("backends.torch.redirect.devices.has_cuda")():
        raise NeedsGPUError.of(f"the extension {name!r}, which is written in CUDA C,")
    return original(name, sources, *args, **kwargs)
