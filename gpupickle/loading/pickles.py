"""Plain pickles: how to know one, and how to undo what Windows' text mode did to it."""

import itertools
import pickle
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

from gpupickle.errors import LoadError, TooLargeError, TruncatedError, warn
from gpupickle.files.source import HEAD, Source, Tape
from gpupickle.imports import name_of_code
from gpupickle.unpickling.safe import loop_for
from gpupickle.unpickling.scanning import Scanner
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


# Tell whether a pickle came from the same `Pickler` as those before it, and so shares their memo.
# A file does not say. Up to protocol 3 the slots are numbered in it, and that settles the matter.
# From protocol 4 on they are only counted, so the same bytes can refer back to an earlier pickle or
# to their own. Both readings are then followed, with nothing called, to see which makes sense.

_COUNTED = (b"\x80\x04", b"\x80\x05")
_UNCLEAR = "it does not show whether its pickles were written by one Pickler, and so share objects"


class SharedMemo:
    """The memo of the pickles that have been read from one file."""

    def __init__(self, *, is_expected: bool = False) -> None:
        """With `is_expected`, it is shared unless the file shows otherwise, as in pickle."""
        self.slots: dict[int, Any] = {}
        self.texts: set[str] = set()
        self.names: set[tuple[str, str] | None] = set()  # of the classes and functions
        self._noted = 0  # how many of the slots those two cover
        self._is_shared = True if is_expected else None  # as far as the file has shown
        self._source: Source | None = None
        self._is_for_one_source = not is_expected

    def read(self, source: Source, session: Session) -> Any:
        """Run the next pickle, with the memo that it was written for."""
        if self._is_for_one_source and source is not self._source:  # as the members of an archive
            self._source, self._is_shared = source, None
            self._forget()
        if self.slots and source.head().startswith(_COUNTED):
            source, is_shared = self._judge(source, session)
            if not is_shared:
                self._forget()
        loop = loop_for(source, session)
        loop.memo = self.slots
        return loop.load()

    def _forget(self) -> None:
        self.slots, self.texts, self.names, self._noted = {}, set(), set(), 0

    def _judge(self, source: Source, session: Session) -> tuple[Source, bool]:
        """Return a source that has the pickle still unread, and whether it needs this memo."""
        for slot in range(self._noted, len(self.slots)):
            if type(value := self.slots.get(slot)) is str:
                self.texts.add(value)
            elif callable(value):
                self.names.add(name_of_code(value))
        self._noted = len(self.slots)
        start, tape = source.position, Tape(source)
        alone = _Reading(tape.replay(), session, SharedMemo())
        shared = _Reading(tape.replay(), session, self)
        if source.size is None:
            return tape.replay(), self._choose(alone, shared)
        source.seek(start)
        return source, self._choose(alone, shared)

    def _choose(self, alone: "_Reading", shared: "_Reading") -> bool:
        if alone.is_possible != shared.is_possible:
            self._is_shared = shared.is_possible
            return shared.is_possible
        if not shared.is_possible:
            return False
        if alone.fetched == shared.fetched:
            return self._is_shared is not False  # it matters only to later pickles
        if alone.doubts != shared.doubts:
            is_shared = shared.doubts < alone.doubts
            if is_shared != self._is_shared:
                warn(f"{_UNCLEAR}; they were read as {'sharing' if is_shared else 'separate'}")
            return is_shared
        if self._is_shared is None:
            raise LoadError(
                f"{_UNCLEAR}. If they were, read them with one gpupickle.Unpickler; "
                "if not, open the file and call gpupickle.load for each"
            )
        return self._is_shared


class _Code(NamedTuple):
    """What a reading has for a class or function."""

    name: tuple[str, str] | None


class _Slots(dict[int, Any]):
    """A reading's memo. It goes on from the earlier slots, and shows only what kind each is."""

    def __init__(self, earlier: dict[int, Any]) -> None:
        self.earlier = earlier
        self.fetched: list[Any] = []

    def __len__(self) -> int:
        return len(self.earlier) + super().__len__()

    def __getitem__(self, slot: int) -> Any:
        value = super().__getitem__(slot) if slot in self else _kind_of(self.earlier[slot])
        # Which object it is matters only if it can be changed.
        is_constant = type(value) in (str, _Code)
        self.fetched.append(value if is_constant else slot - len(self.earlier))
        return value


def _kind_of(value: Any) -> Any:
    if type(value) in (list, dict, set, tuple):
        return type(value)()
    if type(value) is str:
        return value
    return _Code(name_of_code(value)) if callable(value) else object()


class _Reading(Scanner):
    """Follows a pickle with some earlier memo, and notes what no pickler would have written."""

    def __init__(self, source: Source, session: Session, earlier: SharedMemo) -> None:
        super().__init__(source, session.budget)
        self._buffers = itertools.repeat(b"")
        self._earlier = earlier
        self._keys: dict[int, tuple[Any, set[str]]] = {}  # of each dict, by its id
        self._values: dict[int, str] = {}  # by id: the strings that dicts have as values
        self.memo = _Slots(earlier.slots)
        self.fetched = self.memo.fetched
        self.is_possible = True
        self.doubts = 0
        try:
            self.load()
        except TooLargeError:
            raise
        except _RawBytesError:
            self.is_possible = not earlier.slots
        except LoadError:
            self.is_possible = False
        texts = [value for value in self.memo.values() if type(value) is str]
        # A pickler refers back to a string that it has met. Equal ones are usually the same one.
        self.doubts += sum(text in earlier.texts for text in texts)
        # A root container that seems to hold itself is far likelier to hold the last root.
        if not earlier.slots and 0 in self.fetched and type(self.memo.get(0)) in (list, dict):
            self.is_possible = False

    def find_class(self, module: str, qualname: str) -> Any:
        if qualname == "NumpyArrayWrapper":
            raise _RawBytesError
        if (module, qualname) in self._earlier.names:
            raise LoadError("a class is named twice")
        return _Code((module, qualname))

    def call(self, function: Any, args: Any, *more: Any) -> Any:
        if type(function) not in (_Code, object):
            raise LoadError("data is called")
        return object()

    new = call

    def update(self, obj: Any, items: list[Any]) -> None:
        _, keys = self._keys.setdefault(id(obj), (obj, set()))
        for key, value in zip(items[::2], items[1::2], strict=True):
            if type(key) in (list, dict, set) or (type(key) is str and key in keys):
                raise LoadError("no dict has such a key")
            if type(key) is str:
                keys.add(key)
                self.doubts += id(key) in self._values
            if type(value) is str:
                self._values[id(value)] = value


class _RawBytesError(LoadError):
    """joblib's bytes follow, which are no opcodes. It writes each pickle with a new pickler."""
