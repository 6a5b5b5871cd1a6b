"""Run a graph of ours on the C unpickler, and say where it failed without running it again."""

import io
import pickle
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gpupickle.errors import GPUPickleError, LoadError
from gpupickle.files.source import Source
from gpupickle.unpickling.loop import OpcodeLoop, describe
from gpupickle.unpickling.names import Names
from gpupickle.unpickling.scanner import Scanner

_SLOT = "memo slot"  # a module name that no real module has


def run_fast(loop: OpcodeLoop, graph: bytes, persistent_load: Callable[[Any], Any] | None) -> Any:
    """Run `graph` in the place of `loop`, which has the memo that it begins with."""
    names, slots = loop.session.names, dict(loop.memo)
    unpickler = _Unpickler(graph, slots, names)
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    try:
        with loop.session.running(loop):
            return unpickler.load()
    except (GPUPickleError, MemoryError):
        raise
    except Exception as error:
        retracer = _Retracer(loop.source, slots, unpickler.memo.copy())
        retracer.load()
        for name in retracer.names if names.will_fail else ():  # to list all that are missing
            names.find_class(*name)
        raise LoadError(f"{retracer.failed_step(error)}: {error!r}") from error


class _Unpickler(pickle.Unpickler):
    def __init__(self, graph: bytes, slots: dict[int, Any], names: Names) -> None:
        seeds = (b"c%s\n%d\n" % (_SLOT.encode(), n) + pickle.MEMOIZE + pickle.POP for n in slots)
        super().__init__(io.BytesIO(b"".join((pickle.PROTO, b"\x05", *seeds, graph, pickle.STOP))))
        self._slots = slots
        self._names = names

    def find_class(self, module: str, qualname: str) -> Any:
        if module == _SLOT:
            return self._slots[int(qualname)]
        return self._names.find_class(module, qualname)


class _Retracer(Scanner):
    """Finds the steps that the C unpickler took after the last entry in its memo."""

    def __init__(self, source: Source, slots: dict[int, Any], made: dict[int, Any]) -> None:
        super().__init__(source)
        self.memo = slots
        self._made = made
        self._steps: list[tuple[Any, str]] = []  # the object being restored, if any, and the words

    def call(self, function: Any, *args: Any) -> Any:
        if len(self.memo) == len(self._made):
            self._steps.append(
                (None, f"calling {describe(self._real(function))} failed {self.place()}")
            )
        return {} if isinstance(self._made.get(len(self.memo)), dict) else object()  # for `place`

    new = call

    def build(self, obj: Any, state: Any) -> Any:
        if len(self.memo) == len(self._made) and hasattr(
            type(real := self._real(obj)), "__setstate__"
        ):
            self._steps.append((real, f"restoring {describe(type(real))} failed {self.place()}"))
        return obj

    def _real(self, token: Any) -> Any:
        slots = (slot for slot in reversed(self.memo) if self.memo[slot] is token)
        return self._made.get(next(slots, -1), token)

    def failed_step(self, error: Exception) -> str:
        """Say which step raised `error`. Nested objects can end together, with a step for each."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        owners = [next(iter(frame.f_locals.values()), error) for frame in frames]
        for obj, words in self._steps:
            is_in_c = type(getattr(type(obj), "__setstate__", None)) is not FunctionType
            if obj is None or any(obj is owner for owner in owners) or (is_in_c and not frames):
                return words
        return self._steps[0][1] if self._steps else "rebuilding the object failed"
