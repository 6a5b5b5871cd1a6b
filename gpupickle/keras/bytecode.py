"""Read the names and constants of a marshalled function as data. No code object is ever made."""

import base64
import binascii
import io
from dataclasses import dataclass
from typing import Any

_FIXED = {"N": 0, "T": 0, "F": 0, ".": 0, "S": 0, "I": 8, "g": 8, "y": 16}  # type code: bytes
_KEPT = 0x80  # marks a value that a later "r" may refer to


@dataclass
class Outline:
    name: str
    names: set[str]  # globals and attributes
    integers: list[int]
    instructions: bytes


def outline(function: Any) -> Outline | None:
    """Describe a function as Keras stored it, or return None if it cannot be read."""
    text = function[0] if isinstance(function, list) and function else function
    if not isinstance(text, str):
        return None
    try:
        found = _Reader(_decode(text)).value()
    except (ValueError, IndexError, TypeError, RecursionError):
        return None
    return found if isinstance(found, Outline) else None


def _decode(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").encode(), validate=True)
    except binascii.Error:  # before Keras 2.1
        return text.encode("raw_unicode_escape")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.stream = io.BytesIO(data)
        self.kept: list[Any] = []
        self.interned: list[Any] = []  # Python 2 refers back to these alone

    def take(self, size: int) -> bytes:
        data = self.stream.read(size)
        if len(data) != size:
            raise ValueError("truncated")
        return data

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size), "little", signed=size == 4)

    def value(self) -> Any:
        code = self.number(1)
        if not code & _KEPT:
            return self.body(chr(code))
        slot = len(self.kept)
        self.kept.append(None)
        self.kept[slot] = self.body(chr(code - _KEPT))
        return self.kept[slot]

    def body(self, code: str) -> Any:
        if code in _FIXED:
            self.take(_FIXED[code])
            return None
        if code == "i":
            return self.number()
        if code in "stuaAzZ":
            text = self.take(self.number(1 if code in "zZ" else 4)).decode("latin1")
            self.interned += [text] if code == "t" else []
            return text
        if code in "()>":
            return [self.value() for _ in range(self.number(1 if code == ")" else 4))]
        if code in "rR":
            return (self.kept if code == "r" else self.interned)[self.number()]
        if code == "c":
            return self.function()
        raise ValueError(f"unknown type code {code!r}")

    def function(self) -> Outline:
        # Python versions differ in how many counts and lists they store, but not in their order.
        self.take(16)
        while chr(self.take(4)[0] & ~_KEPT) != "s":
            pass
        self.stream.seek(-4, io.SEEK_CUR)
        instructions, constants, names, _, *rest = (self.value() for _ in range(8))
        self.take(4)
        self.value()
        return Outline(
            name=str(rest[-1]).rpartition(".")[2],
            names=set(names),
            integers=[constant for constant in constants if isinstance(constant, int)],
            instructions=str(instructions).encode("latin1"),
        )
