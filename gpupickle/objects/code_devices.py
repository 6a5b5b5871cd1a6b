"""The device fields of code that is stored by value: its globals, defaults and class attributes.

A script's ``device = "cuda"`` is frozen into the functions that use it, and follows like an
attribute of that name. The states here are cloudpickle's.
"""

import contextlib
from collections.abc import Callable
from types import CellType
from typing import Any

from gpupickle.objects.device_fields import is_device_name, is_device_text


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
