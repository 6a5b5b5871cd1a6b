"""The one rule for which parts of an object name a device, and so follow its arrays.

`dump` and the mixin mark those parts with `mark_devices`. For other tools' files and for
`portable()`, `unpickling.follow` rewrites them.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpupickle.arrays.devices import DEVICE_NAME
from gpupickle.objects.attributes import attributes_of, vars_of
from gpupickle.objects.recipes import DeviceText, DeviceValue
from gpupickle.registry import Path, State

Fields = dict[Path, DeviceValue | DeviceText]
FieldRules = Iterable[Callable[[State], Mapping[Path, Any]]]

_NAMES = ("device", "device_", "device_name")
_INNER_TABLES = ("__dict__", "__pydantic_extra__", "__pydantic_private__")  # in pydantic's state


def is_device_text(value: Any) -> bool:
    """Whether a value is a string that has the form of a device's name."""
    return type(value) is str and DEVICE_NAME.fullmatch(value) is not None


def is_device_name(name: Any) -> bool:
    """Whether an attribute or a variable is named for a device."""
    return type(name) is str and (name in _NAMES or name.endswith("_device"))


def device_fields(state: Any, rules: FieldRules = ()) -> Fields:
    """Find the parts that name a device, in a pickled state or in a dict of attributes.

    They are the strings in attributes that are named for a device, and whatever the class's
    `TypeRule.device_fields` add.
    """
    found: Fields = {}
    for path, table in _attribute_tables(state):
        for name, value in dict.items(table):
            if type(value) is str and is_device_name(name) and is_device_text(value):
                found[(*path, name)] = DeviceText(value)
        for rule in rules:
            found.update({(*path, *inner): value for inner, value in rule(table).items()})
    return found


def _attribute_tables(state: Any) -> Iterator[tuple[Path, State]]:
    if type(state) is tuple:  # as with slots, or the keywords of a partial
        yield from (((index,), part) for index, part in enumerate(state) if type(part) is dict)
    elif type(state) in (dict, OrderedDict):
        yield (), state
        yield from (((key,), state[key]) for key in _INNER_TABLES if type(state.get(key)) is dict)


def has_attribute_items(obj: Any) -> bool:
    """Whether an object is a dict whose items can be read as attributes, like an `AttrDict`."""
    if not isinstance(obj, dict):
        return False
    return hasattr(type(obj), "__getattr__") or any(key in dict.keys(obj) for key in vars_of(obj))


def named_values(obj: Any) -> dict[str, Any]:
    """An object's attributes in their declared order, with the fields of a named tuple."""
    names = getattr(type(obj), "_fields", ()) if isinstance(obj, tuple) else ()
    return dict(zip(names, obj, strict=False)) if names else attributes_of(obj)


def mark_devices(obj: Any, reduced: tuple[Any, ...], rules: FieldRules) -> tuple[Any, ...]:
    """Return an object's reduce tuple with its device fields marked. Nothing else is changed."""
    padded: tuple[Any, ...] = (*reduced, None, None, None)
    _, args, state, _, entries = padded[:5]
    fields = {(2, *path): field for path, field in device_fields(state, rules).items()}
    for place, values in (1, args), (2, state):
        if type(values) in (tuple, list) and any(map(is_device_text, values)):
            fields |= {(place, index): DeviceText(values[index]) for index in _places(obj, values)}
    if entries and has_attribute_items(obj):
        marks = device_fields(dict(entries))
        pairs = enumerate(entries)
        fields |= {(4, index, 1): marks[key,] for index, (key, _) in pairs if (key,) in marks}
    for path, field in fields.items():
        reduced = _with(reduced, path, field)
    return reduced


def _places(obj: Any, values: Sequence[Any]) -> list[int]:
    """Find the device attributes among values that a reduce tuple lists without their names."""
    attributes = named_values(obj)
    names = {path[0] for path in device_fields(attributes) if len(path) == 1}
    start = len(values) - len(attributes)
    if start >= 0 and all(map(operator.is_, values[start:], attributes.values())):
        return [start + index for index, name in enumerate(attributes) if name in names]
    # They are in an order of the class's own, so take only what no other attribute holds too.
    others = {id(value) for name, value in attributes.items() if name not in names}
    wanted = {id(attributes[name]) for name in names} - others
    return [index for index, value in enumerate(values) if id(value) in wanted]


def _with(container: Any, path: Path, value: Any) -> Any:
    """Return a copy of nested containers that has `value` at `path`."""
    if not path:
        return value
    changed = list(container) if type(container) is tuple else container.copy()
    changed[path[0]] = _with(container[path[0]], path[1:], value)
    return tuple(changed) if type(container) is tuple else changed
