"""Run a graph of ours on the C unpickler. It needs no repair, and so none of the opcode loop."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from gpupickle.errors import GPUPickleError, LoadError
from gpupickle.files.source import Source
from gpupickle.imports import ours
from gpupickle.unpickling.session import Session

_SLOT = "memo slot"  # a module name that no real module has


class CUnpickler(pickle.Unpickler):
    """The C unpickler, with functions in the place of its two methods."""

    def __init__(self, file: Any, find_class: Any, persistent_load: Any) -> None:
        super().__init__(file)
        self.find_class = find_class  # type: ignore[method-assign]
        if persistent_load:
            self.persistent_load = persistent_load  # type: ignore[method-assign]


class _LoopOnDemand:
    """Passes for an opcode loop, which is made only if a backend asks something of it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = functools.cache(make)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)


def source_of(graph: bytes) -> Source:
    """A graph as a whole pickle."""
    return Source.of(_whole(graph))


def _whole(*opcodes: bytes) -> bytes:
    return b"".join((pickle.PROTO, b"\x05", *opcodes, pickle.STOP))


def run_in_c(
    graph: bytes,
    slots: dict[int, Any],
    session: Session,
    persistent_load: Callable[[Any], Any] | None,
    make_loop: Callable[[], Any],
) -> Any:
    """Run `graph`, with a memo that begins as `slots`, in the place of ``make_loop()``.

    A failure is traced to its place without running anything again.
    """
    names = session.names

    def find_class(module: str, qualname: str) -> Any:
        return slots[int(qualname)] if module == _SLOT else names.find_class(module, qualname)

    seeds = (b"c%s\n%d\n" % (_SLOT.encode(), n) + pickle.MEMOIZE + pickle.POP for n in slots)
    file = io.BytesIO(_whole(*seeds, graph))
    unpickler = CUnpickler(file, find_class, persistent_load)
    try:
        with session.running(_LoopOnDemand(make_loop)):
            return unpickler.load()
    except (GPUPickleError, MemoryError):
        raise
    except Exception as error:
        made = unpickler.memo.copy()
        retracer = ours("unpickling.scanning.Retracer")(source_of(graph), slots, made)
        retracer.load()
        for name in retracer.names if names.will_fail else ():  # to list all that are missing
            names.find_class(*name)
        raise LoadError(f"{retracer.failed_step(error)}: {error!r}") from error
