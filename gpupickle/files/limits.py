"""The limits on what a file may make a reader do."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpupickle.errors import OptionError, TooLargeError

_FREE_BYTES = 1 << 30
_FREE_RATIO = 200
_FREE_OPCODES = 5_000_000
_OPCODES_A_BYTE = 10


class Limits(NamedTuple):
    """Bounds far above real use, which keep a hostile file from exhausting the machine."""

    nesting: int = 32  # of archives, compressed streams and pickles within one another
    decompressed_bytes: int | None = None  # by default 1 GiB and 200 times the file's size
    opcodes: int | None = None  # of an untrusted file; by default 5 million and 10 for each byte

    @classmethod
    def of(cls, limits: "Mapping[str, int] | Limits | None") -> "Limits":
        if isinstance(limits, Limits):
            return limits
        names = list(cls._fields)
        if limits is not None and not (
            isinstance(limits, Mapping)
            and all(name in names and type(n) is int and n >= 0 for name, n in limits.items())
        ):
            raise OptionError(f"limits must map some of {names} to whole numbers, not {limits!r}")
        return cls(**(limits or {}))


class Budget:
    """What is left of the limits to one read of a file.

    All that is nested in the file shares it, or each layer and each member would multiply the
    limits. The defaults grow with `size()`: the bytes that the outermost file really has, which
    for a pipe are those that have come so far.
    """

    def __init__(
        self, limits: Limits, size: Callable[[], int] = int, *, is_trusted: bool = False
    ) -> None:
        self._limit, self._size, self._is_trusted = limits.decompressed_bytes, size, is_trusted
        self._spent = self._declared = 0
        self.opcodes: Iterator[None]  # each opcode that is run takes one
        if is_trusted:
            self.opcodes = itertools.repeat(None)
        elif limits.opcodes is None:
            self.opcodes = itertools.chain.from_iterable(_lots_of_opcodes(size))
        else:
            self.opcodes = itertools.repeat(None, min(limits.opcodes, sys.maxsize))

    def declare(self, nbytes: int) -> None:
        """Make room for what a file of ours says that it holds, but only if it is trusted."""
        if self._is_trusted:
            self._declared += nbytes

    def check(self, nbytes: int) -> None:
        """Raise unless the file may expand to so many more bytes."""
        limit = self._limit
        if limit is None:
            limit = _FREE_BYTES + _FREE_RATIO * self._size() + self._declared
        if self._spent + nbytes > limit:
            raise TooLargeError(
                f"it decompresses to more than the limit of {limit:,} bytes; "
                "if that is expected, pass limits={'decompressed_bytes': ...}"
            )

    def spend(self, nbytes: int) -> None:
        self.check(nbytes)
        self._spent += nbytes


def _lots_of_opcodes(size: Callable[[], int]) -> Iterator[Iterator[None]]:
    given = 0
    while (more := _FREE_OPCODES + _OPCODES_A_BYTE * size() - given) > 0:
        given += more
        yield itertools.repeat(None, more)
