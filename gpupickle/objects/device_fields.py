"""The one rule for which parts of an object name a device, and so follow its arrays.

`dump` and the mixin mark those parts with `mark_devices`. For other tools' files and for
`portable()`, `unpickling.follow` rewrites them.
"""

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from types import CellType
from typing import Any

from gpupickle.arrays.library import DEVICE_NAME, kind_of
from gpupickle.objects.attributes import named_values, vars_of
from gpupickle.objects.recipes import DeviceText, DeviceValue
from gpupickle.objects.settings import gpu_named_by, loaded_parts, path_of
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


# The device fields of code that is stored by value: its globals, defaults and class attributes.
# A script's ``device = "cuda"`` is frozen into the functions that use it, and follows like an
# attribute of that name. The states here are cloudpickle's.


def with_devices(code: Any, state: Any, replace: Callable[[str], Any]) -> Any:
    """Copy the state of a function or a class, with `replace(text)` in each device field."""

    def replaced(name: Any, value: Any) -> Any:
        return (
            replace(value) if is_device_name(str(name).lower()) and is_device_text(value) else value
        )

    def in_table(table: dict[str, Any] | None) -> Any:
        return table and {name: replaced(name, value) for name, value in table.items()}

    def in_cell(name: str, cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # an empty cell
            if (value := replaced(name, cell.cell_contents)) is not cell.cell_contents:
                return CellType(value)
        return cell

    attributes, slots = state
    if isinstance(code, type):
        return in_table(attributes), slots
    slots = {**slots, **{key: in_table(slots[key]) for key in ("__globals__", "__kwdefaults__")}}
    names = code.__code__.co_varnames[: code.__code__.co_argcount]
    if defaults := slots["__defaults__"]:
        slots["__defaults__"] = tuple(map(replaced, names[-len(defaults) :], defaults))
    if cells := slots["__closure__"]:
        slots["__closure__"] = tuple(map(in_cell, code.__code__.co_freevars, cells))
    return attributes, slots


def gpu_settings(root: Any, followed: Container[str] = ()) -> Iterator[tuple[str, Any]]:
    """Give the path and the value of each setting that names a GPU, live or in stubs.

    `followed` has the kinds of device, such as "cuda", that hold arrays in the same file. A device
    field of such a kind goes where the arrays go, and so is no setting.
    """
    for step in loaded_parts(root):
        if gpu := gpu_named_by(step):
            is_named = step.part.is_attribute and is_device_name(step.key)
            is_field = type(step.value) is DeviceText or (is_named and is_device_text(step.value))
            if not (is_field and kind_of(gpu) in followed):
                yield path_of(step), str(step.value) if isinstance(step.value, str) else step.value
