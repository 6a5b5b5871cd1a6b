"""The device that a plain-pickled storage was on, which its bytes name as its *location*."""

import pickle
import re
import struct

from gpupickle.arrays.devices import normalize

_NOTE = re.compile(
    rb"\0gpupickle: saved from ([a-z]+:\d+)\Z"
)  # torch ignores what follows the data


def for_the_host(payload: bytes, device: str) -> bytes:
    """Rewrite a storage so that torch loads it to the CPU, and note its device at the end."""
    return (
        payload.replace(_text(device), _text("cpu"), 1)
        + b"\0gpupickle: saved from "
        + normalize(device).encode()
    )


def as_saved(payload: bytes) -> bytes:
    """Undo `for_the_host`, if that was done."""
    note = _NOTE.search(payload[-64:])
    return payload.replace(_text("cpu"), _text(note[1].decode()), 1) if note else payload


def _text(value: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(value)) + value.encode()
