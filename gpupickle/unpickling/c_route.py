"""Try another tool's pickle on the C unpickler, wherever that gives what the opcode loop would.

Every name is seen before it is used. So long as each is one that runs no user's code, the attempt
can be given up at any point, and the loop starts afresh: nothing will have run twice.
"""

import argparse
import contextlib
import dataclasses
import enum
import functools
import operator
import pickle
import sys
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpupickle.imports import dotted_name, name_of_code, package_of
from gpupickle.objects.stubs import is_stub
from gpupickle.patching import gc_paused
from gpupickle.registry import NAME_RULES, Placeholder, rule_for
from gpupickle.unpickling.allowed import ALLOWED
from gpupickle.unpickling.c_graph import CUnpickler
from gpupickle.unpickling.loop import OpcodeLoop

# An attempt is judged by reference counts, which each Python keeps in its own way.
_IS_TESTED = (
    sys.implementation.name == "cpython"
    and sys.version_info[:2] <= (3, 15)
    and "free-threading" not in sys.version
)
_PROTOCOLS = {pickle.PROTO + bytes([number]): number for number in range(2, 6)}
# The methods by which an object can run its class's code while it is unpickled, or discarded.
_HOOKS = {"__new__", "__setstate__", "__reduce__", "__reduce_ex__", "__del__", "_missing_"}
_HOOKS |= {"__getattr__", "__getattribute__"}  # which are asked for a `__setstate__`
_KEY_HOOKS = {"__hash__", "__eq__"}
_CONTAINER_HOOKS = {"__setitem__", "append", "extend", "add"}
_LIBRARIES = ("numpy", "sklearn", "torch")  # whose own methods may run again
# The backends whose replacements may not.
_RUN_CODE = [f"gpupickle.backends.{name}" for name in ("cloudpickle", "numba", "theano.graphs")]
_WITH_DEVICE_FIELDS = (argparse.Namespace, functools.partial, SimpleNamespace)


class _GiveUp(Exception):
    """The pickle needs the opcode loop."""


class CRouteLoop(OpcodeLoop):
    """An opcode loop that first lets C try."""

    def load(self) -> Any:
        source, options = self.source, self.session.options
        has_hooks = options.find_class or options.persistent_load or options.encoding
        is_plain = _IS_TESTED and not (
            has_hooks or self.memo or self.session.is_nested or options.missing == "stub"
        )
        if is_plain and source.size is not None and (proto := _PROTOCOLS.get(source.head(2))):
            start, self.proto = source.position, proto
            with contextlib.suppress(Exception), self.session.running(self):
                return _Attempt(self).run()
            source.seek(start)
            self.proto = 0
        return super().load()


class _Attempt:
    """One run on the C unpickler, which is given a proxy for each class that we must watch."""

    def __init__(self, loop: OpcodeLoop) -> None:
        self._loop = loop
        self._proxies = [_proxy(object, id, id)]  # the first is not used, and so has no holders
        self._uncalled: set[type] = set()  # the classes whose proxies have made nothing so far
        self._made: list[Any] = []  # the objects whose device fields have not been seen to
        self._awaiting: dict[int, Any] = {}  # the watched objects that have no state yet

    @gc_paused
    def run(self) -> Any:
        loop = self._loop
        unpickler = CUnpickler(loop.source.file, self._find_class, loop.persistent_load)
        try:
            root = unpickler.load()
            del unpickler
            # A class that was saved as a value has left its proxy in the object, or in a call.
            if self._uncalled or len(set(map(sys.getrefcount, self._proxies))) > 1:
                raise _GiveUp
            if loop.session.placer.placement.has_moved:
                loop.session.follower.note_whole(self._made)
        finally:
            for obj in self._awaiting.values():
                del vars(obj)["__setstate__"]
            vars(self).clear()  # the proxies last until the next collection, and must hold nothing
        loop.source.position = loop.source.file.tell()
        return root

    def _find_class(self, module: str, qualname: str) -> Any:
        found = self._loop.find_class(module, qualname)
        if is_stub(found) or found is operator.getitem:  # for the latter, see `remembered`
            raise _GiveUp
        if not isinstance(found, type):
            is_ours = str(getattr(found, "__module__", "")).startswith("gpupickle.backends.")
            is_replacement = is_ours and found.__module__ not in _RUN_CODE
            if (
                is_replacement
                or not callable(found)
                or (name_of_code(found) in ALLOWED and found.__module__ != "gpupickle.stored")
            ):
                return found
            raise _GiveUp
        if issubclass(found, Placeholder) or not _runs_no_users_code(found):
            raise _GiveUp
        if issubclass(found, enum.Enum | np.generic) or found in (np.ndarray, np.dtype):
            return found  # whose repairs are only for Python 2's bytes
        rule, call = rule_for(found), NAME_RULES.named(dotted_name(found)).call
        is_mended = rule.repair or self._loop.upgrader.rows_for(found)
        is_watched = is_mended or rule.device_fields or rule.as_device_value
        is_simple = name_of_code(found) in ALLOWED and (rule.accessor or not _has_attributes(found))
        if is_simple and not (is_watched or call):
            return found
        if not call:  # torch names a storage's class without calling it, and our reader takes that
            self._uncalled.add(found)
        self._proxies.append(
            _proxy(found, self._call, self._new_watched if is_watched else self._new)
        )
        return self._proxies[-1]

    def _call(self, cls: Any, *args: Any) -> Any:
        if name_of_code(cls) not in ALLOWED:
            raise _GiveUp
        self._uncalled.discard(cls)
        obj = self._loop.call(cls, args)
        if type(obj) in _WITH_DEVICE_FIELDS:
            self._made.append(obj)
        elif not NAME_RULES.named(dotted_name(cls)).call:  # a state may follow, unwatched
            raise _GiveUp
        return obj

    def _new(self, cls: Any, *args: Any, **kwargs: Any) -> Any:
        self._uncalled.discard(cls)
        self._made.append(obj := cls.__new__(cls, *args, **kwargs))
        return obj

    def _new_watched(self, cls: Any, *args: Any, **kwargs: Any) -> Any:
        self._uncalled.discard(cls)
        obj = self._loop.new(cls, args, kwargs)
        vars(obj)["__setstate__"] = functools.partial(self._build, obj)  # C looks there first
        self._awaiting[id(obj)] = obj
        return obj

    def _build(self, obj: Any, state: Any) -> None:
        del vars(self._awaiting.pop(id(obj)))["__setstate__"]
        if self._loop.build(obj, state) is not obj:
            raise _GiveUp


def _proxy(cls: type, call: Callable[..., Any], new: Callable[..., Any]) -> type:
    """Make a class of the same name, for which ``call(cls, ...)`` and ``new(cls, ...)`` act."""
    kind = type("Proxy", (type,), {"__call__": lambda _, *args: call(cls, *args)})
    made: type = kind(cls.__name__, (), {"__new__": lambda _, *a, **k: new(cls, *a, **k)})
    return made


def _has_attributes(cls: type) -> bool:
    """Whether a class's instances keep attributes, of which one may name a device."""
    is_standard = package_of(cls) in sys.stdlib_module_names
    return cls in _WITH_DEVICE_FIELDS if is_standard else bool(cls.__dictoffset__)


def _runs_no_users_code(cls: type) -> bool:
    """Whether all that unpickling can run of a class is that of a library which we know."""
    hooks = _HOOKS | (_CONTAINER_HOOKS if issubclass(cls, list | dict | set | deque) else set())
    if any(vars(base).get("__slots__") for base in cls.__mro__):
        hooks.add("__setattr__")
    if cls.__hash__ is not None:
        hooks |= _KEY_HOOKS
    for base in cls.__mro__:
        package = package_of(base)
        own = {name for name in hooks & vars(base).keys() if not _is_generated(base, name)}
        is_known = package in _LIBRARIES or (
            name_of_code(base) in ALLOWED and package != "gpupickle"
        )
        if own and not (is_known or base.__module__ == "enum"):
            return False
    return True


def _is_generated(cls: type, name: str) -> bool:
    """Whether Python wrote a method of a named tuple, an enumeration or a dataclass."""
    if name == "__new__":
        return "_fields" in vars(cls) or issubclass(cls, enum.Enum)
    code = getattr(vars(cls)[name], "__code__", None)
    is_key_hook = name in _KEY_HOOKS and dataclasses.is_dataclass(cls)
    return is_key_hook and code is not None and code.co_filename == "<string>"
