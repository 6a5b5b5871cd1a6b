"""Take one object apart, as pickle would, but by the registry's reducers first."""

import copyreg
import sys
from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from gpupickle.imports import package_of
from gpupickle.objects.attributes import has_slots, split_slots
from gpupickle.objects.device_fields import mark_devices, named_values
from gpupickle.objects.stand_ins import Missing
from gpupickle.registry import TypeRule, has_backend, rule_for

PROTOCOL = 5

_PICKLING_METHODS = (
    "__getstate__",
    "__reduce__",
    "__reduce_ex__",
    "__getnewargs__",
    "__getnewargs_ex__",
)


class Reducer:
    """The reductions of one save. It remembers them, so that no `__getstate__` runs twice.

    `override` and `dispatch_table` are those of a pickler, and are asked first.
    """

    def __init__(
        self,
        override: Callable[[Any], Any] | None = None,
        dispatch_table: Mapping[type, Callable[[Any], Any]] | None = None,
    ) -> None:
        self.rules: dict[type, TypeRule] = {}
        self._override = override
        self._dispatch_table = dispatch_table or {}
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, obj: Any) -> Any:
        """Return a reduce tuple, a name, a `Record`, a recipe, or NotImplemented for code."""
        if id(obj) not in self._done:
            self._done[id(obj)] = obj, self._reduce(obj)
        return _with_contents(iter, self._done[id(obj)][1])

    def peek(self, obj: Any) -> Any:
        """Reduce an object without running a user's code: where that would run, list its parts."""
        rule = self.rule(type(obj))
        if id(obj) in self._done or not (rule.is_users or _has_users_pickling(type(obj))):
            return self(obj)
        if rule.accessor and rule.reduce:  # an array, whose device its attributes do not show
            return self(obj)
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
                own += (*rule.reduce, *filter(None, [rule.as_device_value]))
            self.rules[cls] = rule._replace(reduce=own)
        return self.rules[cls]

    def _reduce(self, obj: Any) -> Any:
        reduced = self._override(obj) if self._override else NotImplemented
        if reduced is not NotImplemented or type(obj) is FunctionType:
            return _with_contents(list, reduced)
        rule = self.rule(type(obj))
        for reduce in rule.reduce:
            if (reduced := reduce(obj)) is not NotImplemented:
                break
        else:
            if isinstance(obj, type):
                return NotImplemented
            standard = copyreg.dispatch_table.get(type(obj))
            reduced = standard(obj) if standard else obj.__reduce_ex__(PROTOCOL)
        if type(reduced) is not tuple or (rule.accessor and len(reduced) == 2):  # a bare array
            return reduced
        return edited(obj, _with_contents(list, reduced), rule)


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


def _with_contents(convert: Callable[[Any], Any], reduced: Any) -> Any:
    """Convert a reduce tuple's items and entries. Pickle wants iterators, which get used up."""
    if type(reduced) is not tuple or len(reduced) < 4:
        return reduced
    contents = (None if part is None else convert(part) for part in reduced[3:5])
    return *reduced[:3], *contents, *reduced[5:]


def _has_users_pickling(cls: type) -> bool:
    """Whether a class has a pickling method from outside the libraries that we know."""
    return any(
        type(vars(base).get(name)) is FunctionType
        for base in cls.__mro__
        if not (package_of(base) in sys.stdlib_module_names or has_backend(package_of(base)))
        for name in _PICKLING_METHODS
    )
