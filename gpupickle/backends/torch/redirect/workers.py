"""torch's launchers, which may be asked for one worker for each GPU where there is none."""

from collections.abc import Callable
from typing import Any

import torch

from gpupickle.backends.torch.redirect.devices import has_cuda, with_arguments
from gpupickle.redirecting.patcher import RedirectPatcher
from gpupickle.redirecting.workers import NoWorkersError


def install(patcher: RedirectPatcher) -> None:
    patcher.wrap_everywhere(torch.multiprocessing, "start_processes", _start_processes)
    patcher.wrap_after_import("torch.distributed.run", {"determine_local_world_size": _per_node})


@with_arguments
def _start_processes(arguments: dict[str, Any]) -> None:
    if arguments["nprocs"] == 0 and not has_cuda():
        raise NoWorkersError


def _per_node(original: Callable[[str], int], nproc_per_node: str) -> int:
    if str(nproc_per_node) == "0" and not has_cuda():
        raise NoWorkersError
    return 1 if nproc_per_node == "gpu" and not has_cuda() else original(nproc_per_node)
