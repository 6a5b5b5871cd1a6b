"""A pickler for objects that are nested more deeply than the recursion limit allows."""

import pickle
from collections.abc import Callable
from typing import Any

from gpupickle.errors import SaveError
from gpupickle.objects.attributes import ATOMS

MAX_DEPTH = 1_000_000

_PythonPickler: Any = pickle._Pickler
_WITH_OPCODES = (ATOMS - {complex}) | {
    dict,
    list,
    tuple,
    set,
    frozenset,
    bytearray,
    pickle.PickleBuffer,
}


class DeepPickler(_PythonPickler):  # type: ignore[misc]
    """Python's pickler without its recursion.

    Saving one object only lists its steps: bytes to write, and parts to save. A loop then takes
    them in order. Raising the recursion limit would affect the whole program.
    """

    def __init__(
        self, file: Any, protocol: int, reduce: Callable[[Any], Any], **options: Any
    ) -> None:
        super().__init__(file, protocol, **options)
        self._write_now, self._reduce = file.write, reduce
        self._steps: list[tuple[Any, ...]] = []

    def dump(self, obj: Any) -> None:
        if self.proto >= 2:
            self._write_now(pickle.PROTO + bytes([self.proto]))
        self.write = self._write_large_bytes = self._write_later
        pending: list[tuple[int, tuple[Any, ...]]] = [(0, (super().save, obj))]
        try:
            while pending:
                depth, (action, *args) = pending.pop()
                if depth > MAX_DEPTH:
                    raise SaveError(f"it is nested more than {MAX_DEPTH:,} levels deep")
                self._steps = []
                action(*args)
                pending += [(depth + 1, step) for step in reversed(self._steps)]
        finally:
            del self.write, self._write_large_bytes, self._steps  # which refer back to the pickler
        self._write_now(pickle.STOP)

    def reducer_override(self, obj: Any) -> Any:
        """Reduce what C's pickler would ask about. Python's also asks about dicts and lists."""
        return NotImplemented if type(obj) in _WITH_OPCODES else self._reduce(obj)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        self._steps.append((super().save, obj, save_persistent_id))

    def memoize(self, obj: Any) -> None:
        self._steps.append((self._memoize_now, obj))

    def _write_later(self, *chunks: bytes) -> None:
        self._steps += [(self._write_now, chunk) for chunk in chunks]

    def _memoize_now(self, obj: Any) -> None:
        if id(obj) in self.memo:  # one of its own parts held it, and has made it already
            self._write_now(pickle.POP + self.get(self.memo[id(obj)][0]))
        else:
            super().memoize(obj)
