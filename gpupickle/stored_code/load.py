"""Make the classes and functions that a file stores by value."""

import dataclasses
import io
import pickle
import platform
import sys
import weakref
from typing import Any

from gpupickle.errors import LoadError, MissingCodeError, UnsafeError
from gpupickle.imports import frozen
from gpupickle.objects.recipes import Call
from gpupickle.objects.stubs import make_stub
from gpupickle.unpickling.session import Session, active_session, current_session

PYTHON = f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}"
SELF = -1  # the persistent id by which stored code refers to what it defines

TOKENS: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
ORIGINALS: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_RECEIVED: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()


@frozen
class Definition:
    """A class or function stored by value. `save` writes these.

    It complains only when it is used: a helper of a class that is alive here is not needed.
    `token` is None for a function.
    """

    def __init__(
        self,
        module: str,
        qualname: str,
        python: str,
        token: str | None,
        skeleton: bytes,
        outside: list[Any],
    ) -> None:
        self._args = module, qualname, python, token, skeleton, outside
        self._body: tuple[bytes, list[Any]] | None = None
        self._name = f"{module}.{qualname}"
        self._session = session = active_session() or Session()
        session.findings.code.append(self._name)
        self._problem = ""
        self._used = self._building = False
        runnable = python == PYTHON and session.runs_code
        # A function's stored code comes first, unlike a class's: nothing tests for its identity.
        self._value = session.names.substitute(module, qualname, alive=bool(token) or not runnable)
        if self._value is None and token and session.runs_code:
            self._value = ORIGINALS.get(token)
        if self._value is not None:
            return
        if python != PYTHON:
            self._problem = f"stored as bytecode of {python}, which {PYTHON} cannot run"
        elif not runnable:
            self._problem = "stored as bytecode, which this load does not run"
        else:
            # As with cloudpickle, a class that comes again is the same class, brought up to date.
            # But one that comes with placed arrays may hold some, and so belongs to this load.
            known = {} if session.placer.placement.has_placed else _RECEIVED
            self._value = known.get(token or "")
            if self._value is None:
                self._value = self._run(skeleton, outside, lambda make, args: make(*args))
            self._building = self._value is not None
            if self._building and token:
                TOKENS[self._value], known[token] = token, self._value

    def __setstate__(self, body: tuple[bytes, list[Any]]) -> None:
        self._body = body
        if self._building:
            self._building = False
            self._run(*body, lambda fill, state: fill(self._value, state))
            if self._problem and self._used:
                raise MissingCodeError(f"it needs {self._name}, {self._problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, self._args, self._body

    def _run(self, data: bytes, outside: list[Any], apply: Any) -> Any:
        if not (active_session() or self._session).runs_code:  # whatever was done to this object
            raise UnsafeError(f"it is not safe: it tries to run the stored code of {self._name}")
        # The code is to call a library's own functions, not a backend's replacements for them.
        lookups = Session(
            dataclasses.replace(self._session.options, missing="error", uses_backends=False)
        )
        try:
            with lookups:
                parts = _CodeUnpickler(data, outside, self).load()
            return apply(*parts)
        except Exception as error:
            absent = ", ".join(lookups.names.missing)
            why = f"it uses {absent}, which is missing" if absent else repr(error)
            self._problem = f"whose stored code cannot be rebuilt here: {why}"
            return None

    def _get(self) -> Any:
        self._used = True
        if self._problem:
            raise MissingCodeError(f"it needs {self._name}, {self._problem}")
        return self._value


@frozen
def use(definition: Definition) -> Any:
    """The class or function that a definition stands for."""
    if type(definition) is not Definition:
        raise LoadError(f"expected stored code, not {type(definition).__name__}")
    session = definition._session
    if session is active_session():
        session.watch_for_torch(definition._value)
    if not definition._problem or session is not active_session():
        return definition._get()
    module, qualname = definition._args[:2]
    if session.names.trust and session.options.missing == "error":
        remark = "stored as bytecode, which safe mode never runs: trust a class of your own"
        session.names.trust.refused.setdefault(f"{module}.{qualname}", remark)
    session.names.note_missing(f"{module}.{qualname}", definition._problem)
    return make_stub(module, qualname, Call(use, definition))


class _CodeUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, outside: list[Any], definition: Definition) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = outside
        self._definition = definition

    def persistent_load(self, number: Any) -> Any:
        if number == SELF:
            return self._definition._value
        value = self._outside[number]
        return value._get() if type(value) is Definition else value

    def find_class(self, module: str, qualname: str) -> Any:
        return current_session().names.find_class(module, qualname)
