"""Follow a pickle without running it."""

import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gpupickle.files.limits import Budget
from gpupickle.files.source import Source
from gpupickle.unpickling.loop import OpcodeLoop, describe
from gpupickle.unpickling.session import Session


class Scanner(OpcodeLoop):
    """Follows a pickle's opcodes, and makes and calls nothing. A name is just its last part."""

    def __init__(
        self,
        source: Source,
        budget: Budget | None = None,
        on_persistent_id: Callable[[Any], Any] = id,
    ) -> None:
        """`budget` is that of the load which this is a part of."""
        super().__init__(source, Session.lazy(), on_persistent_id)
        self.session.budget = budget or self.session.budget
        self.names: dict[tuple[str, str], None] = {}  # those met so far

    def find_class(self, module: str, qualname: str) -> Any:
        self.names[module, qualname] = None
        return qualname

    def _ignore(self, *args: Any) -> Any:
        return object()

    call = new = extend = update = _ignore  # type: ignore[assignment]

    def build(self, obj: Any, state: Any) -> Any:
        return obj


class Retracer(Scanner):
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
