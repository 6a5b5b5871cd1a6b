"""Follow a pickle without running it."""

from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.files.source import Source
from gpupickle.unpickling.loop import Machine
from gpupickle.unpickling.options import Policy
from gpupickle.unpickling.session import Session


class Scanner(Machine):
    """Follows a pickle's opcodes, and makes and calls nothing. A name is just its last part."""

    def __init__(
        self,
        source: Source,
        turns: Iterator[None] | None = None,
        on_persistent_id: Callable[[Any], Any] = id,
    ) -> None:
        """`turns` are those of the load that this is a part of."""
        super().__init__(source, Session(Policy(inert=True)), on_persistent_id)
        self.session.turns = turns or self.session.turns

    def find_class(self, module: str, qualname: str) -> Any:
        return qualname

    def _ignore(self, *args: Any) -> Any:
        return object()

    call = new = extend = update = _ignore  # type: ignore[assignment]

    def build(self, obj: Any, state: Any) -> Any:
        return obj
