"""A file whose bytes come from a function."""

from collections.abc import Callable
from typing import Any

from gpupickle.files.source import RandomAccess


class Pulled(RandomAccess):
    """`pull(position, view)` fills some or all of the view, and returns how much."""

    def __init__(self, nbytes: int, pull: Callable[[int, memoryview], int]) -> None:
        super().__init__(nbytes)
        self._pull = pull

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._nbytes - self._position, 0)]
        count = self._pull(self._position, view) if view else 0
        self._position += count
        return count
