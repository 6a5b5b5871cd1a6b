"""The limits on what a file may make a reader do."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields

from gpupickle.errors import OptionError

_FREE_BYTES = 1 << 30

_FREE_RATIO = 200

_FREE_OPCODES = 5_000_000

_OPCODES_A_BYTE = 10


@dataclass(frozen=True)
class Limits:
    """Bounds far above real use, which keep a hostile file from exhausting the machine."""

    nesting: int = 32  # of archives, compressed streams and pickles within one another
    decompressed_bytes: int | None = None  # by default 1 GiB and 200 times the compressed size
    opcodes: int | None = None  # of an untrusted file; by default 5 million and 10 for each byte

    @classmethod
    def of(cls, limits: "Mapping[str, int] | Limits | None") -> "Limits":
        if isinstance(limits, Limits):
            return limits
        names = [limit.name for limit in fields(cls)]
        if limits is not None and not (
            isinstance(limits, Mapping)
            and all(name in names and type(n) is int and n >= 0 for name, n in limits.items())
        ):
            raise OptionError(f"limits must map some of {names} to whole numbers, not {limits!r}")
        return cls(**(limits or {}))

    def decompressed(self, compressed: int, declared: int = 0) -> int:
        """The most that `compressed` bytes may expand to. A file of ours declares its own size."""
        if self.decompressed_bytes is not None:
            return self.decompressed_bytes
        return _FREE_BYTES + _FREE_RATIO * compressed + declared

    def opcode_budget(self, size: Callable[[], int] = int) -> Iterator[None]:
        """One item for each opcode that a file may run. A stream's `size` grows as it is read."""

        def lots() -> Iterator[Iterator[None]]:
            given = 0
            while (more := _FREE_OPCODES + _OPCODES_A_BYTE * size() - given) > 0:
                given += more
                yield itertools.repeat(None, more)

        if self.opcodes is None:
            return itertools.chain.from_iterable(lots())
        return itertools.repeat(None, min(self.opcodes, sys.maxsize))
