"""The collectives that bring sharded arrays together, during `dump(gather=True)`."""

import contextvars
from collections.abc import Callable
from typing import Any

ACTIVE: contextvars.ContextVar["Gathering | None"] = contextvars.ContextVar("gather", default=None)


class Gathering:
    """The collectives of one save. Every rank runs them all, in the order in which they came."""

    def __init__(self) -> None:
        self.signatures: list[str] = []
        self._collectives: list[Callable[[], Any]] = []
        self._done = 0

    def add(self, signature: str, collective: Callable[[], Any]) -> Callable[[], Any]:
        """Add a collective, and return the function with which the writer gets its result."""
        self.signatures.append(signature)
        self._collectives.append(collective)
        count = len(self._collectives)
        return lambda: self.run_until(count)

    def run_until(self, count: int) -> Any:
        result = None
        while self._done < count:
            self._done += 1
            del result  # before the next is made
            result = self._collectives[self._done - 1]()
        return result
