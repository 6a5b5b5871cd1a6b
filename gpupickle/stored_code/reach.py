"""Which code an object reaches, and whether predicting needs each function or only training."""

import enum
import functools
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from gpupickle.objects.attributes import ATOMS
from gpupickle.stored_code.bytecode import facts_of
from gpupickle.stored_code.credentials import credentials_of_environment, names_a_credential
from gpupickle.stored_code.functions import wrapping
from gpupickle.stored_code.own import is_code, travels
from gpupickle.stored_code.uses import Use, import_ahead, is_module, uses_of
from gpupickle.stored_code.values import Look, look_at

_PREDICTS = re.compile(
    r"_*(predict\w*|forward|call|transform|generate|decision_function|setstate|portable_rebuild)_*"
)
_TRAINS = re.compile(
    r"_*(init|post_init|attrs_post_init|main|setup|prepare_data|configure_optimizers"
    r"|(\w+_)?fit(_\w+)?|(on_|re|pre)?train\w*|\w+_step|\w+_dataloader)_*"
)
_STORED_BY_NAME = type, FunctionType, BuiltinFunctionType, np.ufunc, logging.Logger


class Role(enum.IntEnum):
    TRAINING = 0  # the data that it names stays behind
    OTHER = 1
    PREDICTING = 2  # what it lacks is an error of the load


@functools.lru_cache(maxsize=4096)
def _role_by_name(name: str) -> Role:
    if _PREDICTS.fullmatch(name):
        return Role.PREDICTING
    return Role.TRAINING if _TRAINS.fullmatch(name) else Role.OTHER


def _is_fixed(value: Any) -> bool:
    """Whether a value is stored alike for as long as it is the same object."""
    return type(value) in ATOMS or is_module(value) or issubclass(type(value), _STORED_BY_NAME)


class Reach:
    """The code that one save has met, and the role of each part. A role only ever rises.

    A method's role comes from its name. Whatever a function names has that function's role.
    """

    def __init__(self, peek: Callable[[Any], Any], keep: Collection[str]) -> None:
        self.assigned: set[str] = set()  # the variables that change while a model is in use
        self._peek, self._keep = peek, keep
        self._roles: dict[int, Role] = {}
        self._uses: dict[int, tuple[Any, list[Use]]] = {}
        self._looks: dict[tuple[int, str], tuple[Any, Look]] = {}
        self._roots: set[int] = set()
        self._pending: list[tuple[Any, Role]] = []
        self._methods: dict[str, list[tuple[Any, Role]]] = defaultdict(list)  # and their class's
        self._named: dict[str, Role] = {}  # by the attribute's name

    @functools.cached_property
    def _known(self) -> set[str]:
        return credentials_of_environment()

    def role(self, code: Any) -> Role:
        return self._roles.get(id(code), Role.OTHER)

    def covers(self, code: Any) -> bool:
        """Whether a file can refer to some code without storing more than it does."""
        return id(code) in self._roles or not travels(code)

    def uses(self, code: Any) -> list[Use]:
        if id(code) not in self._uses:
            self._uses[id(code)] = code, uses_of(code)
        return self._uses[id(code)][1]

    def look(self, name: str, value: Any, role: Role) -> Look:
        """Look through a value. For training code, only until it turns out to be data."""
        key = id(value), name if names_a_credential(name) or type(value) in ATOMS else ""
        until_data = role is Role.TRAINING
        if key not in self._looks or not (until_data or self._looks[key][1].is_whole):
            self._looks[key] = (
                value,
                look_at(name, value, self._peek, self._keep, self._known, until_data=until_data),
            )
        return self._looks[key][1]

    def state(self, others: list[Use]) -> list[Any] | None:
        """All that was reached, as objects and texts, or None if some of it may change unseen."""
        found: list[Any] = []
        for code, uses in (*self._uses.values(), (None, others)):
            found += code, self.role(code), code.__code__ if type(code) is FunctionType else None
            for use in uses:
                value = use.value
                if type(value) is str and value in self._known:
                    return None
                if not (_is_fixed(value) or wrapping(value)):
                    if not ((look := self.look_if_any(value)) and look.is_whole and look.is_inline):
                        return None
                    value = ascii(value)
                found += use.label, value
        return found

    def look_if_any(self, value: Any) -> Look | None:
        return self._looks.get((id(value), ""), (None, None))[1]

    def add(self, root: Any) -> None:
        """Follow a class, function or module that the object itself holds."""
        self._roots.add(id(root))
        is_training = type(root) is FunctionType and _role_by_name(root.__name__) is Role.TRAINING
        self._pending.append((root, Role.TRAINING if is_training else Role.PREDICTING))
        self._drain()

    def follow(self, use: Use) -> Look:
        """Look at the whole of some data that is to travel after all."""
        look = self.look(use.name, use.value, Role.OTHER)
        self._pending += ((code, Role.TRAINING) for code, _ in look.code)
        self._drain()
        return look

    def _drain(self) -> None:
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            # A private method that none of this code names is there for a library to call.
            for name, methods in self._methods.items():
                if name not in self._named and _role_by_name(name) is Role.OTHER:
                    roles = ((method, min(most, Role.OTHER)) for method, most in methods)
                    self._pending += (each for each in roles if self._would_rise(*each))

    def _would_rise(self, code: Any, role: Role) -> bool:
        return self._roles.get(id(code), -1) < role

    def _visit(self, code: Any, role: Role) -> None:
        if not self._would_rise(code, role):
            return
        self._roles[id(code)] = role
        if isinstance(code, type):
            self._visit_class(code, role)
            return
        if type(code) is FunctionType:
            self._visit_function(code, role)
        for use in self.uses(code):
            if use.name == "__class__":
                self._follow(use, Role.TRAINING)  # `super()` asks no more of it
                continue
            own = role if use.is_named else min(role, Role.OTHER)
            is_function = type(use.value) is FunctionType and use.namespace is not None
            if is_function and own is Role.OTHER and _role_by_name(use.name) is Role.TRAINING:
                own = Role.TRAINING
            self._follow(use, own)
            if own is Role.PREDICTING and use.name not in getattr(code, "__qualname__", ""):
                self._construct(use.value)

    def _visit_function(self, function: FunctionType, role: Role) -> None:
        facts = facts_of(function.__code__)
        if facts.imports:
            import_ahead(function, is_needed=role is Role.PREDICTING)
            self._uses.pop(id(function), None)
        if role is not Role.TRAINING:
            self.assigned |= facts.stores
        for name in facts.names:
            if self._named.get(name, -1) < role:
                self._named[name] = role
                for method, most in self._methods.get(name, ()):
                    self._pending.append((method, min(most, self._role_of_method(name))))

    def _visit_class(self, cls: type, role: Role) -> None:
        for use in self.uses(cls):
            if wrapping(use.value) or (type(use.value) is FunctionType and travels(use.value)):
                self._methods[use.name].append((use.value, role))
                self._pending.append((use.value, min(role, self._role_of_method(use.name))))
            else:
                is_base = use.label.startswith(".<base")
                self._follow(use, role if is_base else min(role, Role.OTHER))

    def _role_of_method(self, name: str) -> Role:
        by_name, named = _role_by_name(name), self._named.get(name, Role.TRAINING)
        if name == "__init__":  # as in ``super().__init__()``; but see `_construct`
            return Role.TRAINING if named < Role.PREDICTING else Role.OTHER
        if by_name is Role.OTHER and name.startswith("_") and not name.endswith("__"):
            return named
        return named if named is Role.PREDICTING else by_name

    def _construct(self, cls: Any) -> None:
        """Note that predicting may make an instance of a class, unless the object has its own."""
        if isinstance(cls, type) and id(cls) not in self._roots:
            makers = (
                vars(base).get(n) for base in cls.__mro__ for n in ("__init__", "__post_init__")
            )
            self._pending += ((maker, Role.OTHER) for maker in makers if travels(maker))

    def _follow(self, use: Use, role: Role) -> None:
        value = use.value
        if type(value) in ATOMS:
            return
        if is_code(value) or isinstance(value, type):
            self._pending += [(value, role)] if travels(value) else []
        elif wrapping(value):
            self._pending.append((value, role))
        elif not (is_module(value) and use.namespace is not None):  # whose parts are uses too
            for code, is_type in self.look(use.name, value, role).code:
                self._pending.append((code, min(role, Role.OTHER)))
                if role is Role.PREDICTING and not is_type:
                    self._construct(code)
