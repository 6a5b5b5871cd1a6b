"""Tell what a file is by its content, and read one object from it."""

import pickletools
from typing import Any

from gpupickle.errors import EmptyFileError, LoadError
from gpupickle.format import compression
from gpupickle.format.reader import is_ours
from gpupickle.format.source import Source
from gpupickle.machine import Machine
from gpupickle.native import load_native
from gpupickle.session import Session

# The opcodes that a pickle can begin with: those that need nothing on the stack.
_OPENINGS = {ord(opcode.code) for opcode in pickletools.opcodes if not opcode.stack_before}


def read(source: Source, session: Session) -> tuple[Any, Source]:
    """Read the next object. Also returns the source in which any further one would be."""
    with session.nested():
        head = source.head()
        if not head:
            raise EmptyFileError("it is empty" if not source.position else "it has no more objects")
        if is_ours(source):
            return load_native(source, session), source
        if codec := compression.codec_of(head):
            limit = session.policy.limits.decompressed
            return read(compression.decompressed(codec, source, limit), session)
        if head[0] not in _OPENINGS:
            raise LoadError(f"it is not a pickle: it begins with {head[:16]!r}")
        return Machine(source, session).load(), source
