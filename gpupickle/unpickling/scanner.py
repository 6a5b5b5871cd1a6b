"""Follow a pickle without running it."""

from collections.abc import Callable
from typing import Any

from gpupickle.files.limits import Budget
from gpupickle.files.source import Source
from gpupickle.unpickling.loop import OpcodeLoop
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
