"""Look through a value that stored code refers to, for secrets, data and more code."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, ForwardRef, TypeVar

from gpupickle.arrays.record import Record
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.walk import Step, walk
from gpupickle.stored_code.absent import Absent
from gpupickle.stored_code.credentials import is_credential, names_a_credential
from gpupickle.stored_code.functions import wrapping
from gpupickle.stored_code.own import is_code, travels
from gpupickle.stored_code.uses import is_module

_LARGE = 16 << 10  # bytes
_LONGEST_CONFIG = 200  # the keys of a larger dict are data, as a vocabulary's are
_DATA_CLASSES = (  # how their names end
    *("Dataset", "DatasetDict", "DatasetV2", "DataLoader", "DataModule"),
    *("DataFrame", "LazyFrame", "Series", "DMatrix", "Bunch"),
)
_COLLECTIONS = {list, tuple, set, frozenset}
_NOT_LOOKED_INTO = type, Absent, TypeVar, ForwardRef  # the last two travel without their module
_PLAIN = {*_COLLECTIONS, dict, object, range, slice, bytearray}
# Where an object that is named for a credential keeps it, as a field or a node of a config does.
_VALUE_FIELDS = ("default", "value", "_value", "_val", "_secret_value", "token", "key")


@dataclass
class Look:
    """What one value holds."""

    code: list[tuple[Any, bool]] = field(default_factory=list)  # and whether it is just a `type()`
    secrets: dict[str | bytes, str] = field(default_factory=dict)  # each with its name
    environments: set[int] = field(default_factory=set)  # the ids of `os.environ` and its copies
    nbytes: int = 0
    has_arrays: bool = False
    has_data_set: bool = False
    is_plain: bool = True  # whether it has only arrays, devices and Python's own containers
    is_whole: bool = True  # False if the look ended at the first sign of data

    @property
    def is_data(self) -> bool:
        return self.has_data_set or self.nbytes >= _LARGE

    @property
    def is_inline(self) -> bool:
        """Whether any pickler can write it as it is."""
        return self.is_plain and not (self.has_arrays or self.secrets)


def look_at(
    name: str,
    value: Any,
    peek: Callable[[Any], Any],
    keep: Collection[str] = (),
    known: Collection[str] = (),
    *,
    until_data: bool = False,
) -> Look:
    """Walk a value as a pickler would. `known` has texts that are secret wherever they are.

    `peek` reduces an object without running a user's code.
    """
    look = Look()

    def children(step: Step) -> Iterator[tuple[Any, Any, str]]:
        """Each part's key, its value, and the name of the credential that it belongs to."""
        owner = _owner(step, name)
        try:
            for key, part in () if step.key in keep else _parts(step.value, look, peek):
                yield key, part, owner
        except Exception:  # whoever pickles it will say why
            look.is_plain = False

    for step in walk(value, children):
        part = step.value
        if type(part) in (str, bytes):
            look.nbytes += len(part)
            if secret := _secret_name(step, name, keep, known):
                look.secrets[part] = secret
        elif type(part) in ATOMS:
            look.nbytes += 8
        elif travels(part) or is_module(part):
            look.code.append((part, step.key == "<args>"))
        if until_data and look.is_data:
            look.is_whole = False
            break
    return look


def _owner(step: Step, name: str) -> str:
    if not step.holder:
        return name if names_a_credential(name) else ""
    return str(step.part[2] or (step.key if names_a_credential(step.key) else ""))


def _secret_name(step: Step, name: str, keep: Collection[str], known: Collection[str]) -> str:
    """The name under which a text is a credential, or "" if it is none."""
    key = step.key if step.holder else name
    if (step.holder and key in keep) or not step.value:
        return ""
    if is_credential(key, step.value) or (type(step.value) is str and step.value in known):
        return str(key if type(key) is str and key.isidentifier() else name)
    if not (owner := step.part[2] if step.holder else "") or key == "<key>":
        return ""
    is_in_object = any(each.key in ("<args>", "<state>") for each in _since(step, owner))
    return str(owner) if key in _VALUE_FIELDS or not is_in_object else ""


def _since(step: Step, owner: str) -> Iterator[Step]:
    return (each for each in step.trail() if each.part[2] == owner)


def _parts(obj: Any, look: Look, peek: Callable[[Any], Any]) -> Iterator[tuple[Any, Any]]:
    cls = type(obj)
    if obj is os.environ or obj is getattr(os, "environb", os.environ) or _is_environment(obj):
        look.environments.add(id(obj))
        look.is_plain = False
    elif cls is dict:
        yield from _entries(list(obj.items()))
    elif cls in _COLLECTIONS:
        yield from ((None, item) for item in list(obj))
    elif cls is Record:
        look.nbytes, look.has_arrays = look.nbytes + obj.layout.nbytes, True
    elif cls is DeviceValue:
        inner = look_at("", obj.on_host, peek)
        look.nbytes, look.has_arrays = (
            look.nbytes + inner.nbytes,
            look.has_arrays or inner.has_arrays,
        )
    elif cls is Call:
        yield from (("<args>", part) for part in obj.reduced[1])
    elif wrapper := wrapping(obj):
        look.is_plain = False
        yield from ((None, function) for function in wrapper[1])
    elif is_code(obj) or issubclass(cls, _NOT_LOOKED_INTO) or is_module(obj):
        look.is_plain = False
    elif cls not in _PLAIN and cls is not Name and cls is not DeviceText:
        look.has_data_set |= any(base.__name__.endswith(_DATA_CLASSES) for base in cls.__mro__)
        yield from _reduced(obj, look, peek(obj))


def _reduced(obj: Any, look: Look, reduced: Any) -> Iterator[tuple[Any, Any]]:
    if type(reduced) is not tuple:
        look.is_plain &= type(reduced) in (Record, DeviceValue)
        yield from [(None, reduced)] if type(reduced) in (Record, DeviceValue, Call) else ()
        return
    look.is_plain = False
    padded: tuple[Any, ...] = (*reduced, None, None, None)
    function, args, state, items, entries = padded[:5]
    yield from (("<args>", part) for part in (type(obj), function, *args))
    yield "<state>", state
    yield from ((None, item) for item in items or ())
    yield from _entries(list(entries or ()))


def _entries(entries: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    are_names = len(entries) <= _LONGEST_CONFIG
    # A record of a field, as attrs keeps, has the name of its value beside it.
    named = (
        value for key, value in entries[:_LONGEST_CONFIG] if type(key) is str and key == "name"
    )
    field_name = next(filter(names_a_credential, named), None)
    for key, value in entries:
        yield "<key>", key
        name = key if are_names and type(key) is str else None
        yield field_name if field_name and name in ("default", "value") else name, value


def _is_environment(obj: Any) -> bool:
    """Whether a dict is mostly a copy of the environment."""
    if type(obj) is not dict or 2 * len(obj) < len(os.environ):
        return False
    same = sum(type(obj.get(key)) is str and obj[key] == text for key, text in os.environ.items())
    return same >= max(3, len(os.environ) / 2)
