"""The one rule for which parts of an object name a device, and so follow its arrays.

`dump` and the mixin mark those parts with `mark_devices`. For other tools' files and for
`portable()`, `unpickling.follow` rewrites them.
"""

import contextlib
import functools
import operator
import re
import reprlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from types import CellType
from typing import Any, NamedTuple

from gpupickle.arrays.library import ACCELERATORS, DEVICE_NAME, kind_of
from gpupickle.imports import package_of
from gpupickle.objects.attributes import ATOMS, OPAQUE, attributes_of, vars_of
from gpupickle.objects.recipes import DeviceText, DeviceValue
from gpupickle.objects.stubs import PARTS, Missing
from gpupickle.objects.walk import Step, walk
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


# Find the settings by which a model's own code will ask for a GPU, such as ``use_cuda=True``.
# They are data, and are never edited. `load` redirects for them, and `inspect` lists them.

LARGEST = 2000  # a container with more items is data, such as a vocabulary
_CONTAINERS = {dict, OrderedDict, list, tuple, set}
_WORDS = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
PREDICTING = ("forward", "predict", "predict_proba", "transform", "generate", "__call__")
_GPU_WORDS = {"cuda", "gpu", "gpus", "ngpu", "ngpus", "gpuid", "usecuda", "usegpu"}
_DEVICE_WORDS = {"device", "devices", "dev", "accelerator", "location", "ctx", *_GPU_WORDS}
_VOCABULARIES = {"vocab", "vocabulary", "stoi"}  # in which "gpu" is a word, with its number
_SWITCHES = {
    "use",
    "is",
    "on",
    "has",
    "with",
    "enable",
    "enabled",
    "available",
    "flag",
    "mode",
    "train",
    "run",
    "to",
    *_GPU_WORDS,
}
_COUNTS = {"n", "num", "count", "ngpu", "ngpus", "gpus"}
_INDICES = {"device", "id", "ids", "idx", "index", "no", "num", "use", *_COUNTS, *_GPU_WORDS}


class Held(NamedTuple):
    """A part of an object, as `loaded_parts` gives it."""

    key: Any  # the attribute, key or index under which its holder has it
    value: Any
    is_attribute: bool
    is_in_model: bool = False


def path_of(step: Step) -> str:
    """The way from the root, with a torch module's children written as its attributes."""
    names, is_module_table = ["obj"], False
    for key, _, is_attribute, _ in (each.part for each in step.trail()):
        if not (is_attribute or is_module_table):
            names.append(f"[{reprlib.repr(key)}]")
        elif key not in ("_modules", *PARTS):
            names.append(f".{key}")
        is_module_table = is_attribute and key == "_modules"
    return "".join(names)


def loaded_parts(root: Any, apart_from: Iterable[Any] = ()) -> Iterator[Step]:
    """List the objects in `root`, nearest first, and the plain values that are inside a model.

    This runs after every load, so it passes over large containers, and runs no code of theirs.
    """
    predicts: Callable[[Any], bool] = functools.cache(is_model)

    def children(step: Step) -> Iterator[Held]:
        if issubclass(type(step.value), OPAQUE):
            return
        inside = (step.holder and step.part.is_in_model) or predicts(type(step.value))
        for is_attribute, items in _items(step.value):
            for key, value in items:
                if type(value) in ATOMS:
                    if inside and value is not None and value is not False:
                        yield Held(key, value, is_attribute, True)
                elif not (type(value) in _CONTAINERS and not value):
                    yield Held(key, value, is_attribute, inside)

    return walk(root, children, seen={id(obj): obj for obj in apart_from if obj is not root})


def _items(obj: Any) -> Iterator[tuple[bool, Iterable[tuple[Any, Any]]]]:
    cls = type(obj)
    if issubclass(cls, dict) and dict.__len__(obj) <= LARGEST:
        yield False, list(dict.items(obj))
    elif cls in {list, tuple} and len(obj) <= LARGEST:
        yield False, enumerate(obj)
    if cls not in _CONTAINERS:
        yield True, named_values(obj).items()


def is_model(cls: type) -> bool:
    """Whether a class predicts. Of a stub, all that is known is where its class came from."""
    if issubclass(cls, Missing):
        return package_of(cls) not in (*sys.stdlib_module_names, "gpupickle")
    is_standard = package_of(cls) in sys.stdlib_module_names
    return not is_standard and any(
        name in vars(base) for base in cls.__mro__ for name in PREDICTING
    )


def gpu_named_by(step: Step) -> str | None:
    """The GPU that a value asks for, such as "cuda" or "cuda:1", if it is a model's setting."""
    value, holder = step.value, step.holder
    if not (holder and step.part.is_in_model and type(value) in (str, DeviceText, bool, int)):
        return None
    is_listed = type(step.key) is int and not isinstance(holder.value, dict)
    name = holder.key if is_listed else step.key
    words = _words_of(name) if type(name) is str else frozenset()
    if not words & _DEVICE_WORDS or name == "is-cuda":  # cuDF's note of where a buffer was
        return None
    if type(holder.key) is str and _words_of(holder.key) & _VOCABULARIES:
        return None
    if isinstance(value, str):
        text = re.sub("^gpu", "cuda", value.lower())
        return text if DEVICE_NAME.fullmatch(text) and kind_of(text) in ACCELERATORS else None
    if value is True:
        return "cuda" if words & _GPU_WORDS and words <= _SWITCHES else None
    is_index = words <= _INDICES or (is_listed and words == {"devices"})  # as Lightning has them
    if not is_index or not 0 <= value < 64:
        return None
    if words & _COUNTS and not is_listed:
        return "cuda" if value and words & _GPU_WORDS else None
    return f"cuda:{value}"


@functools.lru_cache(maxsize=1024)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(map(str.lower, re.findall(_WORDS, name)))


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
