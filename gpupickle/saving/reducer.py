"""Take one object apart, as pickle would, but by the registry's reducers first."""

import ast
import copyreg
import logging
import sys
import typing
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle
import numpy as np

from gpupickle.arrays.record import Record
from gpupickle.format.framing import PROTOCOL
from gpupickle.imports import package_of
from gpupickle.objects.attributes import has_slots, named_values, split_slots
from gpupickle.objects.device_fields import mark_devices
from gpupickle.objects.pickled import container_parts
from gpupickle.objects.stubs import Missing
from gpupickle.objects.walk import walk
from gpupickle.registry import PlainSave, TypeRule, has_backend, rule_for

# `isinstance` recurses through this, which shows whether the stack has room for a `__getstate__`.
_NESTED = ast.literal_eval("(" * 80 + "()" + ",)" * 80)
_PICKLING_METHODS = (
    "__getstate__",
    "__reduce__",
    "__reduce_ex__",
    "__getnewargs__",
    "__getnewargs_ex__",
)

# What cloudpickle can save and pickle cannot, such as a property or a dict's keys. Code objects
# are left to `by_value`.
BEYOND_PICKLE = {
    cls: reduce
    for cls, reduce in cloudpickle.Pickler._dispatch_table.items()
    if cls not in (logging.Logger, logging.RootLogger, MethodType, CodeType)
}


class Reducer:
    """The reductions of one save. It remembers them, so that no `__getstate__` runs twice.

    `override` and `dispatch_table` are those of a pickler, and are asked first.
    """

    def __init__(
        self,
        override: Callable[[Any], Any] | None = None,
        dispatch_table: Mapping[type, Callable[[Any], Any]] | None = None,
        plain: PlainSave | None = None,
    ) -> None:
        self.rules: dict[type, TypeRule] = {}
        self.unshared: set[int] = set()  # the ids of the arrays that are copied on a write
        self.has_met_users_code = False  # which may change an array that was met before
        self.before_users_code: Callable[[], object] = int
        self._users: set[type] = set()  # the classes that such code pickles
        self._plain = plain
        self._override = override
        self._dispatch_table = dispatch_table or {}
        self._done: dict[int, tuple[Any, Any]] = {}
        self._earlier: dict[int, tuple[Any, Any]] = {}  # those that no running pickler has had

    def begin(self) -> None:
        """Note that a pickler starts, which may be the second one for this object."""
        self._earlier |= self._done
        self._done = {}

    def for_pickler(self, obj: Any) -> Any:
        """Return a reduce tuple, a name, a `Record`, a recipe, or NotImplemented for code.

        A pickler asks twice when an object's arguments hold the object. It then gets new ones,
        since the first are half written, and would load as empty.
        """
        known = self._earlier.pop(id(obj), None) if self._earlier else None
        reduced = known[1] if known else self._reduce(obj)
        if type(reduced) is Record and not self.has_met_users_code:  # it can be made again
            return reduced
        self._done[id(obj)] = obj, reduced
        return with_contents(iter, reduced) if type(reduced) is tuple else reduced

    def peek(self, obj: Any) -> Any:
        """Reduce an object without running a user's code: where that would run, list its parts."""
        rule = self.rule(type(obj))
        known = self._done.get(id(obj)) or self._earlier.get(id(obj))
        is_array = rule.accessor and rule.reduce  # whose device its attributes do not show
        if not known and (is_array or not (rule.is_users or _has_users_pickling(type(obj)))):
            known = self._earlier[id(obj)] = obj, self._reduce(obj)
        if known:
            return with_contents(iter, known[1])
        items = list(obj) if isinstance(obj, list | tuple | set | frozenset | deque) else None
        entries = list(dict.items(obj)) if isinstance(obj, dict) else None
        return mark_devices(
            obj, (type, (type(obj),), named_values(obj), items, entries), rule.device_fields
        )

    def rule(self, cls: type) -> TypeRule:
        if cls not in self.rules:
            rule = rule_for(cls)
            own: Any = (self._dispatch_table[cls],) if cls in self._dispatch_table else ()
            if not issubclass(cls, Missing):  # which only bears a class's name
                own += (*self._reducers(rule), *filter(None, [rule.as_device_value]))
            is_registered = rule.is_users or cls in self._dispatch_table
            if is_registered or _has_users_pickling(cls) or _has_users_reducer(cls):
                self._users.add(cls)
                self.has_met_users_code = True
            self.rules[cls] = rule._replace(reduce=own)
        return self.rules[cls]

    def is_users(self, cls: type) -> bool:
        """Whether a user's code pickles a class's instances."""
        self.rule(cls)
        return cls in self._users

    def _reducers(self, rule: TypeRule) -> tuple[Callable[[Any], Any], ...]:
        plain, reduce_plainly = self._plain, rule.reduce_plainly
        if plain and reduce_plainly and not rule.is_users:
            return (lambda obj: reduce_plainly(obj, plain),)
        return rule.reduce

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        rule = self.rules.get(cls) or self.rule(cls)
        if self.has_met_users_code or self._override:
            isinstance(None, _NESTED)
            if self._override or cls in self._users:
                self.before_users_code()
        if self._override and (reduced := self._override(obj)) is not NotImplemented:
            self.has_met_users_code = True
            return with_contents(list, reduced)
        if cls is FunctionType or cls is CodeType:
            return NotImplemented
        for reduce in rule.reduce:
            if (reduced := reduce(obj)) is not NotImplemented:
                break
        else:
            reduced = self._reduce_as_pickle_does(obj)
        if type(reduced) is not tuple or (rule.accessor and len(reduced) == 2):  # a bare array
            return reduced
        if rule.copies_on_write:
            self.unshared.update(map(id, _arrays_in(reduced)))
        return edited(obj, with_contents(list, reduced), rule)

    def _reduce_as_pickle_does(self, obj: Any) -> Any:
        cls = type(obj)
        if standard := copyreg.dispatch_table.get(cls):
            return standard(obj)
        if issubclass(cls, type):
            return NotImplemented
        if cls in BEYOND_PICKLE:
            reduced = BEYOND_PICKLE[cls](obj)
            if cls is not typing.TypeVar or reduced[0] is not getattr:  # or its name will do
                return reduced
        return obj.__reduce_ex__(self._plain.protocol if self._plain else PROTOCOL)


def edited(obj: Any, reduced: tuple[Any, ...], rule: TypeRule) -> tuple[Any, ...]:
    """Apply a class's edits to a reduce tuple, and mark its device fields."""
    if rule.edit_state and len(reduced) > 2:
        state, slots = split_slots(reduced[2])
        if type(state) is dict:
            for edit in rule.edit_state:
                state = edit(obj, dict(state))
            state = (state, slots) if has_slots(reduced[2]) else state
            reduced = (*reduced[:2], state, *reduced[3:])
    return mark_devices(obj, reduced, rule.device_fields)


def with_contents(convert: Callable[[Any], Any], reduced: Any) -> Any:
    """Convert a reduce tuple's items and entries. Pickle wants iterators, which get used up."""
    if type(reduced) is not tuple or len(reduced) < 4:
        return reduced
    contents = (None if part is None else convert(part) for part in reduced[3:5])
    return *reduced[:3], *contents, *reduced[5:]


def _arrays_in(reduced: Any) -> Iterator[Any]:
    """The NumPy arrays in nested tuples, lists and dicts."""
    steps = walk(reduced, lambda step: container_parts(step.value))
    return (step.value for step in steps if isinstance(step.value, np.ndarray))


def _is_users(code: Any) -> bool:
    return not (package_of(code) in sys.stdlib_module_names or has_backend(package_of(code)))


def _has_users_reducer(cls: type) -> bool:
    reducer = copyreg.dispatch_table.get(cls)
    return type(reducer) is FunctionType and _is_users(reducer)


def _has_users_pickling(cls: type) -> bool:
    """Whether a class has a pickling method from outside the libraries that we know."""
    return any(
        name in vars(base) and type(getattr(base, name)) is FunctionType
        for base in cls.__mro__
        if _is_users(base)
        for name in _PICKLING_METHODS
    )
