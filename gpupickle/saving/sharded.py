"""`dump(gather=True)`: every rank takes part in each gather, and the first writes the file."""

import sys
from collections.abc import Callable
from typing import Any

from gpupickle.arrays.memory import ACTIVE, Gathering
from gpupickle.errors import SaveError
from gpupickle.saving.builder import Graph


def save_gathered(take_apart: Callable[[], Graph], write: Callable[[Graph], None]) -> None:
    """Save on every rank together. A failure on one is raised on all, so none is left waiting."""
    ranks = sys.modules.get("torch.distributed")
    if ranks is None or not (ranks.is_available() and ranks.is_initialized()):
        write(take_apart())
        return

    def together(step: Callable[[], Any], summary: Callable[[], Any] = int) -> Any:
        result = failure = None
        try:
            result = step()
        except Exception as error:
            failure = error
        reports: list[Any] = [None] * ranks.get_world_size()
        ranks.all_gather_object(reports, (failure and repr(failure), summary()))
        if failure:
            raise failure
        for rank, (problem, found) in enumerate(reports):
            if problem or found != reports[0][1]:
                raise SaveError(f"rank {rank} {f'failed: {problem}' if problem else _DIFFERENT}")
        return result

    gathering = Gathering()
    token = ACTIVE.set(gathering)
    try:
        graph = together(take_apart, lambda: gathering.signatures)
    finally:
        ACTIVE.reset(token)

    def write_or_serve() -> None:
        try:
            if ranks.get_rank() == 0:
                write(graph)
        finally:
            gathering.run_until(len(gathering.signatures))

    together(write_or_serve)


_DIFFERENT = "has other sharded tensors than rank 0; every rank must save the same object"
