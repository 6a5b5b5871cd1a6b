"""Point the device fields of loaded objects where the arrays went.

A file of ours has them marked. In any other they are found here, by the same rule.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from gpupickle.imports import imported
from gpupickle.objects.attributes import OPAQUE, named_values, vars_of
from gpupickle.objects.device_fields import (
    FieldRules,
    device_fields,
    has_attribute_items,
    is_device_text,
)
from gpupickle.objects.recipes import DeviceValue
from gpupickle.objects.stubs import RuleFinder
from gpupickle.objects.walk import Holders, live_parts, replace_within
from gpupickle.registry import Path
from gpupickle.unpickling.placement import ArrayPlacer


class DeviceFollower:
    """Sees the values that another tool's pickle gives to its objects, in one load."""

    def __init__(self, placer: ArrayPlacer, is_lazy: bool) -> None:
        self._placer = placer
        self._is_lazy = is_lazy
        # The marked strings of a file of ours whose kind of device held no array in it. Arrays
        # may yet turn up there, in a blob that a `__setstate__` loads.
        self.unsettled: list[str] = []
        self._given: dict[int, tuple[Any, list[str]]] = {}  # by id: an object, and its strings

    def before_state(self, obj: Any, state: Any, rules: FieldRules) -> None:
        """Rewrite a state in place, so that a `__setstate__` already sees the right devices."""
        for path, field in device_fields(state, rules).items():
            if isinstance(field, DeviceValue):
                set_field(state, path, self._placer.bind(field))
            elif not self._is_lazy and (target := self._placer.placement.of_text(str(field))):
                set_field(state, path, target)
            else:  # no array has been on that kind of device so far
                self.note(obj, [functools.reduce(operator.getitem, path, state)])
        if type(state) in (tuple, list):
            self.note(obj, state)

    def note(self, obj: Any, values: Iterable[Any]) -> None:
        """Remember the strings among `values`, which may end up in a device attribute of `obj`."""
        texts = [value for value in values if type(value) is str and is_device_text(value)]
        if texts and not (self._is_lazy or isinstance(obj, OPAQUE)):
            self._given.setdefault(id(obj), (obj, []))[1].extend(texts)

    def note_whole(self, objects: Iterable[Any]) -> None:
        """Note all the attributes of objects that were given nothing but the file's own values."""
        for obj in objects:
            for table in _tables(obj):
                self.note(obj, dict.values(table))

    def finish(self, root: Any) -> Any:
        """Rewrite the attributes that still hold a noted string, and return the root."""
        given, self._given = self._given, {}
        if texts := [text for text in self.unsettled if self._placer.placement.of_text(text)]:
            for obj in Holders([root], live_parts).seen.values():
                self.note(obj, texts)
            given, self._given, self.unsettled = {**self._given, **given}, {}, []
        others = {key: _follow(obj, self._placer, (), texts) for key, (obj, texts) in given.items()}
        return with_others(root, {key: new for key, new in others.items() if new})


def follow_devices(root: Any, placer: ArrayPlacer) -> Any:
    """Rewrite every device field of what an unpickler other than ours has built."""
    rule_of, others = RuleFinder(), {}
    seen = Holders([root], lambda obj: live_parts(obj) if _is_open(obj) else ()).seen
    for key, obj in seen.items():
        rule = rule_of(obj)
        if rule.as_device_value and isinstance(value := rule.as_device_value(obj), DeviceValue):
            others[key] = placer.bind(value)
        elif _is_open(obj) and (new := _follow(obj, placer, rule.device_fields)):
            others[key] = new
    return with_others(root, others)


def _tables(obj: Any) -> list[dict[str, Any]]:
    """A copy of a live object's attributes, and any dict whose items count as attributes too."""
    if isinstance(obj, functools.partial):
        return [named_values(obj), obj.keywords]
    return [named_values(obj), obj] if has_attribute_items(obj) else [named_values(obj)]


def _follow(obj: Any, placer: ArrayPlacer, rules: FieldRules, only: list[str] | None = None) -> Any:
    """Rewrite the device fields of a live object. For a named tuple, return a new one."""
    attributes, *_ = tables = _tables(obj)
    changes = []
    for table in tables:
        for path, field in device_fields(dict(dict.items(table)), rules).items():
            if isinstance(field, DeviceValue):
                changes.append((table, path, placer.bind(field)))
                continue
            text: Any = functools.reduce(dict.__getitem__, path, table)
            if only is None or any(text is given for given in only):
                changes.append((table, path, placer.placement.of_text(str(field)) or text))
    for table, path, value in changes:
        set_field(table, path, value)
        if table is attributes and len(path) == 1 and not isinstance(obj, tuple):
            _set_attribute(obj, path[0], value)
    if changes and isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return tuple.__new__(type(obj), attributes.values())
    return None


def set_field(state: Any, path: Path, value: Any) -> None:
    """Set the item that a path leads to."""
    dict.__setitem__(functools.reduce(operator.getitem, path[:-1], state), path[-1], value)


def _set_attribute(obj: Any, name: str, value: Any) -> None:
    if name in vars_of(obj):
        dict.__setitem__(vars_of(obj), name, value)
    else:
        object.__setattr__(obj, name, value)


def _is_open(obj: Any) -> bool:
    """Whether an object is ours to look into. A `PortableNet` has placed itself."""
    return not isinstance(obj, (*OPAQUE, imported("gpupickle.mixin", "PortableNet") or ()))


def with_others(root: Any, others: dict[int, Any]) -> Any:
    """Put other objects, which are given by the ids of the old ones, wherever those are held."""
    if not others:
        return root
    holding = Holders(root, live_parts).holding(others)
    holding |= {id(new): new for new in others.values() if isinstance(new, tuple)}
    return replace_within(root, holding, lambda obj: others.get(id(obj), obj))
