"""The opcode loop for a file that is not trusted.

`find_class` decides only what a file may name. This also checks what it does with that.
"""

import copyreg
import enum
import pickle
from collections import deque
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, ClassVar

from gpupickle.errors import UnsafeError
from gpupickle.files.source import Source
from gpupickle.format.index import Index
from gpupickle.objects.stubs import is_stub
from gpupickle.registry import NAME_RULES, TypeRule
from gpupickle.unpickling.c_route import CRouteLoop
from gpupickle.unpickling.loop import OpcodeLoop, describe
from gpupickle.unpickling.session import Session

_SHARED = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, enum.Enum)
_NEW: Any = copyreg.__newobj__, copyreg.__newobj_ex__  # type: ignore[attr-defined]
_LARGEST_KEY = 10_000  # hashing a tuple recurses in C, with no limit of its own


class SafeLoop(OpcodeLoop):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(OpcodeLoop.dispatch)

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        if function is _NEW[0]:
            return self.new(args[0], args[1:], {})
        if function is _NEW[1]:
            return self.new(args[0], tuple(args[1]), dict(args[2]))
        return super().call(self._checked(function, args), args)

    def new(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (is_stub(cls) or isinstance(cls, type)):
            raise self._refusal(f"makes an instance of {describe(cls)}, which is not a class")
        return super().new(self._checked(cls, (*args, *kwargs.items())), args, kwargs)

    def build(self, obj: Any, state: Any) -> Any:
        self.check_change(obj)
        return super().build(obj, state)

    def set_state(self, obj: Any, state: Any) -> None:
        self.check_change(obj, state)
        super().set_state(obj, state)

    def extend(self, obj: Any, items: list[Any]) -> None:
        self._check_container(obj, list | deque)
        super().extend(obj, items)

    def update(self, obj: Any, items: list[Any]) -> None:
        self._check_container(obj, dict)
        self._check_keys(items[::2])
        super().update(obj, items)

    def mends(self, obj: Any, rule: TypeRule) -> tuple[Callable[[Any, Any], Any], ...]:
        return super().mends(obj, rule) + rule.check_state

    def check_change(self, obj: Any, state: Any = None) -> None:
        """Let a file change only what it has made, and hide no method behind an attribute."""
        if is_stub(obj):
            return
        if isinstance(obj, _SHARED) or id(obj) in self.session.names.callable:
            raise self._refusal(f"tries to modify {describe(obj)}")
        for part in state if type(state) is tuple else (state,):
            for name, value in part.items() if isinstance(part, dict) else ():
                hides = callable(value) and _is_method(type(obj), str(name))
                if hides or name in ("__class__", "__dict__", "__setstate__"):
                    raise self._refusal(f"tries to replace {describe(type(obj))}.{name}")

    def _checked(self, function: Any, args: tuple[Any, ...]) -> Any:
        """Return `function` if the file may call it with these arguments."""
        if is_stub(function):
            return function
        if id(function) not in self.session.names.callable:
            raise self._refusal(f"calls {describe(function)}, which is not an allowed name")
        name, _ = self.session.names.callable[id(function)]
        check = NAME_RULES.named(name).check_call
        if check is None or check(*args):
            return function
        if self.session.is_lazy or any(map(is_stub, args)):
            return self.session.names.stub_for(name)
        raise self._refusal(f"calls {name} as no pickler does")

    def _check_container(self, obj: Any, kinds: Any) -> None:
        self.check_change(obj)
        if not (is_stub(obj) or isinstance(obj, kinds)):
            raise self._refusal(f"adds items to {describe(type(obj))}")

    def _check_keys(self, keys: list[Any]) -> None:
        for key in keys:
            parts = [key] if isinstance(key, tuple) else []
            for part in parts:  # which grows
                parts += [item for item in part if isinstance(item, tuple)]
                if len(parts) > _LARGEST_KEY:
                    raise self._refusal("has a key of too many nested tuples")

    def _refusal(self, deed: str) -> UnsafeError:
        return UnsafeError(f"it is not safe: {self.place()} it {deed}")

    def load_dict(self) -> None:
        items = self.pop_mark()
        self.append({})
        self.update(self.stack[-1], items)

    def load_frozenset(self) -> None:
        self._check_keys(self.stack)
        super().load_frozenset()

    def load_additems(self) -> None:
        items = self.pop_mark()
        self._check_container(self.stack[-1], set)
        self._check_keys(items)
        set.update(self.stack[-1], items)

    dispatch[pickle.DICT[0]] = load_dict
    dispatch[pickle.FROZENSET[0]] = load_frozenset
    dispatch[pickle.ADDITEMS[0]] = load_additems


def _is_method(cls: type, name: str) -> bool:
    """Whether a class has a method of this name, and not just a default that can be called."""
    found = getattr(cls, name, None)
    if not callable(found) or isinstance(found, type):
        return False
    return name not in getattr(cls, "__dataclass_fields__", ())


def loop_for(
    source: Source,
    session: Session,
    persistent_load: Callable[[Any], Any] | None = None,
    index: Index | None = None,
) -> OpcodeLoop:
    """Make the opcode loop that a load's options call for. Every nested pickle gets one too."""
    trusting = CRouteLoop if index is None else OpcodeLoop
    return (trusting if session.runs_code else SafeLoop)(source, session, persistent_load, index)
