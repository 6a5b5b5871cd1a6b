"""Tell whether a pickle came from the same `Pickler` as those before it, and so shares their memo.

A file does not say. Up to protocol 3 the slots are numbered in it, and that settles the matter.
From protocol 4 on they are only counted, so the same bytes can refer back to an earlier pickle or
to their own. Both readings are then followed, with nothing called, to see which makes sense.
"""

import itertools
from typing import Any, NamedTuple

from gpupickle.errors import LoadError, TooLargeError, warn
from gpupickle.files.source import Source, Tape
from gpupickle.imports import name_of_code
from gpupickle.unpickling.safe_loop import loop_for
from gpupickle.unpickling.scanner import Scanner
from gpupickle.unpickling.session import Session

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
