"""Plain pickles: how to know one, and how to undo what Windows' text mode did to it."""

import pickle
import warnings
from collections import defaultdict
from typing import Any

from gpupickle.errors import LoadError, TruncatedError
from gpupickle.files.source import HEAD, Source
from gpupickle.loading.memo import SharedMemo
from gpupickle.unpickling.safe_loop import loop_for
from gpupickle.unpickling.scanner import Scanner
from gpupickle.unpickling.session import Session

_PROTOCOLS = tuple(pickle.PROTO + bytes([number]) for number in range(2, 6))
_LONG_VALUES = (b"S'", b'S"', b"V", b"X", b"T", b"L")
_LINE_ENDS_WITHIN = 64 << 10


def _scan(head: bytes, *, may_refer_back: bool = False) -> tuple[Scanner, LoadError | None]:
    scanner = Scanner(Source.of(head))
    if may_refer_back:  # to the memo of an earlier pickle
        scanner.memo = defaultdict(str)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in what may be any kind of file
            scanner.load()
    except LoadError as error:
        return scanner, error
    return scanner, None


def is_pickle(head: bytes) -> bool:
    """Whether a file begins as a pickle does. Protocols 0 and 1 have no magic number."""
    if head.startswith(_PROTOCOLS):
        return True
    scanner, error = _scan(head.replace(b"\r\n", b"\n") if _has_only_crlf(head) else head)
    return error is None or (isinstance(error, TruncatedError) and bool(scanner.memo))


def may_be_pickle(head: bytes) -> bool:
    """Whether the first bytes are the start of a pickle, but too little of it to be sure."""
    if head == pickle.PROTO or (len(head) == HEAD and head.startswith(_LONG_VALUES)):
        return True
    scanner, error = _scan(head, may_refer_back=True)
    return error is None or (isinstance(error, TruncatedError) and bool(scanner.metastack))


def read_pickle(source: Source, session: Session) -> Any:
    head = source.head(_LINE_ENDS_WITHIN)
    protocol = str(head[1]) if head.startswith(_PROTOCOLS) else "0 or 1"
    session.findings.versions.writer.setdefault("pickle protocol", protocol)
    if _was_written_as_text(head):
        source = Source(_UnixLines(source), source.name, source.folder)
    if session.is_nested:
        return loop_for(source, session).load()
    session.memo = session.memo or SharedMemo()
    return session.memo.read(source, session)


def _has_only_crlf(data: bytes) -> bool:
    return 0 < data.count(b"\n") == data.count(b"\r\n")


def _was_written_as_text(head: bytes) -> bool:
    """Whether text mode put CRLF at the end of an opcode's line, as no sound pickle has it."""
    if not _has_only_crlf(head) or head.startswith(_PROTOCOLS[1:]):
        return False
    source = Source.of(head)
    source.readline = _refuse_line  # type: ignore[method-assign]
    try:
        Scanner(source).load()
    except LoadError as error:
        return not isinstance(error, TruncatedError)
    return False


def _refuse_line() -> bytes:
    raise LoadError("a line")


class _UnixLines:
    """A source with each CRLF made into LF. That is exact for binary pickles too."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ready = b""

    def read(self, nbytes: int) -> bytes:
        while len(self._ready) < nbytes and (
            raw := self._source.read_some(nbytes - len(self._ready))
        ):
            while raw.endswith(b"\r") and (more := self._source.read_some(1)):
                raw += more
            self._ready += raw.replace(b"\r\n", b"\n")
        data, self._ready = self._ready[:nbytes], self._ready[nbytes:]
        return data

    def readline(self, _: int) -> bytes:
        return self.read(1) if self._ready else self._source.readline().replace(b"\r\n", b"\n")
