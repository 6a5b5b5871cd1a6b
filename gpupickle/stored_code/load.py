"""Stored code as a file has it. Nothing of it runs until something needs it."""

import io
import pickle
import platform
import sys
import weakref
from typing import TYPE_CHECKING, Any

from gpupickle.errors import LoadError, MissingCodeError, UnsafeError
from gpupickle.imports import frozen, import_ours
from gpupickle.objects.recipes import Call
from gpupickle.objects.stubs import is_stub, make_stub
from gpupickle.unpickling.session import Session, active_session

if TYPE_CHECKING:
    from gpupickle.stored_code.program import Program

PYTHON = f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}"
ANY_PYTHON = "any Python, for a newer gpupickle"  # so that an older one's error says what to do
SELF = -1  # the persistent id by which stored code refers to what it defines

TOKENS: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
ORIGINALS: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()

_UNMADE: Any = object()


def program_of(session: Session) -> "Program":
    """What chooses and builds the code of a load that may run it."""
    if session.names.program is None:
        session.names.program = import_ours("stored_code.program").Program(session)
    found: Program = session.names.program
    return found


@frozen
class Definition:
    """A class, a function or a value of stored code. `writer` writes these: see docs/format.rst.

    A class has a `token` and an `outline`, and a value has no `module`.
    """

    def __init__(
        self,
        module: str,
        qualname: str,
        python: str,
        token: str | None,
        skeleton: bytes,
        outside: Any,
        outline: tuple[int, tuple[str, ...]] | None = None,
    ) -> None:
        self._args = module, qualname, python, token, skeleton, outside, outline
        self._body: tuple[bytes, Any] | None = None
        self._name = f"{module}.{qualname}" if module else qualname
        session = active_session() or Session()
        self._session = program_of(session).session if session.runs_code else session
        self._nodes = program_of(session).nodes(outline[1]) if outline and session.runs_code else []
        self._value, self._problem = _UNMADE, ""
        self._is_begun = self._is_wanted = self._is_unfilled = False
        if token or python != ANY_PYTHON:
            session.findings.code.append(self._name)

    def __setstate__(self, body: tuple[bytes, Any]) -> None:
        self._body = body
        if self._is_wanted and self._is_unfilled:  # it was needed within its own body
            self.get()

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, self._args if self._args[-1] else self._args[:-1], self._body

    def get(self, *, whole: bool = True) -> Any:
        """What it stands for. Unless it is wanted `whole`, code may still be empty."""
        if self._value is _UNMADE and not self._problem:
            self._make()
        self._is_wanted |= whole
        if whole and self._is_unfilled and self._body:
            self._is_unfilled = False
            self._run(*self._body, lambda fill, state: fill(self._value, state))
            if self._args[3] and not self._problem:
                program_of(self._session).share(self._value)
        if self._problem:
            raise MissingCodeError(f"it needs {self._name}, {self._problem}")
        return self._value

    def _make(self) -> None:
        module, qualname, python, token, skeleton, outside, outline = self._args
        session = self._session
        runnable = python in (PYTHON, ANY_PYTHON) and session.runs_code
        chosen = None
        if module:
            alive = not runnable or session.options.code == "live"
            chosen = session.names.substitute(module, qualname, alive=alive)
        if chosen is None and token and session.runs_code:
            number = outline and outline[0]
            chosen = program_of(session).class_for(module, qualname, token, self._nodes, number)
        if chosen is not None:
            self._value = chosen
        elif python not in (PYTHON, ANY_PYTHON):
            self._problem = f"stored as bytecode of {python}, which {PYTHON} cannot run"
        elif not runnable:
            self._problem = "stored as code, which this load does not run"
        else:
            if not module:
                self._prepare(outside)
            self._run(skeleton, outside, self._keep)

    def _prepare(self, outside: Any) -> None:
        """Build the code in a value first. It may need the value, and then finds the rest empty."""
        if not self._is_begun:
            self._is_begun = True
            for each in outside:
                if type(each) is Definition:
                    each._get_or_absent(whole=True)

    def _keep(self, make: Any, args: tuple[Any, ...]) -> None:
        if self._value is _UNMADE:  # or making its parts has made it
            self._value, self._is_unfilled = make(*args), True
            if token := self._args[3]:
                TOKENS[self._value] = token
                number = self._args[-1] and self._args[-1][0]
                program_of(self._session).note_class(self._value, token, self._nodes, number)

    def _get_or_absent(self, *, whole: bool) -> Any:
        try:
            return self.get(whole=whole)
        except MissingCodeError as error:
            if self._args[2] != ANY_PYTHON:
                raise
            return program_of(self._session).lacking(str(error))

    def _run(self, data: bytes, outside: Any, apply: Any) -> None:
        if not (active_session() or self._session).runs_code:  # whatever was done to this object
            raise UnsafeError(f"it is not safe: it tries to run the stored code of {self._name}")
        # Code is to call a library's own functions, not a backend's replacements for them.
        is_value = not self._args[0]
        options = self._session.options._replace(missing="error", uses_backends=is_value)
        lookups = Session(options)
        lookups.names.program = program_of(self._session)
        unpickler = _CodeUnpickler(data, outside, self, lookups)
        try:
            with lookups:
                apply(*unpickler.load())
        except Exception as error:
            why = str(error) if isinstance(error, MissingCodeError) else repr(error)
            if is_value and unpickler.missing:
                why = f"it uses {', '.join(unpickler.missing)}, which is missing"
            self._problem = f"whose stored code cannot be rebuilt here: {why}"


@frozen
def use(definition: Definition) -> Any:
    """The class or function that a definition stands for."""
    if type(definition) is not Definition:
        raise LoadError(f"expected stored code, not {type(definition).__name__}")
    session, name = definition._session, definition._name
    session.findings.add("code", name)
    try:
        value = definition.get()
    except MissingCodeError:
        if session is not active_session():
            raise
    else:
        if session is active_session():
            session.watch_for_torch(value)
        return value
    if session.names.trust and session.options.missing == "error":
        remark = (
            "stored as source or bytecode, which safe mode never runs: trust a class of your own"
        )
        session.names.trust.refused.setdefault(name, remark)
    session.names.note_missing(name, definition._problem)
    return make_stub(*definition._args[:2], Call(use, definition))


class _CodeUnpickler(pickle.Unpickler):
    """Reads a skeleton or a body. What is missing becomes a value that fails when it is used."""

    def __init__(self, data: bytes, outside: Any, definition: Definition, lookups: Session) -> None:
        super().__init__(io.BytesIO(data))
        self.missing: list[str] = []
        self._outside = outside
        self._definition = definition
        self._names = lookups.names
        self._program = program_of(lookups)

    def persistent_load(self, key: Any) -> Any:
        if type(key) is str:
            return self._program.makers[key]
        if type(key) is tuple:
            return self.find_class(*key)
        if type(key) is not int:  # what stayed behind
            return key
        if key == SELF:
            return self._definition._value
        value, is_code = self._outside[key], bool(self._definition._args[0])
        return value._get_or_absent(whole=is_code) if type(value) is Definition else value

    def find_class(self, module: str, qualname: str) -> Any:
        module = "pathlib" if module == "pathlib._local" else module  # of Python 3.13 alone
        found = self._names.find_class(module, qualname)
        if not (is_stub(found) and (self._names.missing or f"{module}.{qualname}" in self.missing)):
            return found
        why = "".join(f" ({reason})" for reason in self._names.missing.values() if reason)
        self._names.missing.clear()
        self.missing.append(f"{module}.{qualname}")
        message = f"it uses {module}.{qualname}, which is missing{why}"
        lacking = self._program.lacking(message, (module, qualname))
        return lacking if self._definition._args[2] == ANY_PYTHON else lacking._fail()
