"""Tell whether a program's code is the code that was saved, without running the saved code.

An outline is a list of nodes, one for each class, function or module. A node has a name, the
digests of its code, and a fact for each thing that it uses: the number of another node, or a text
that stands for a value. See docs/format.rst.
"""

import argparse
import contextlib
import enum
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpupickle.imports import imported, package_of
from gpupickle.objects.attributes import ATOMS, attributes_of
from gpupickle.objects.device_fields import is_device_text
from gpupickle.objects.walk import reach
from gpupickle.packages import FUSED_PACKAGES
from gpupickle.registry import has_backend, rule_for
from gpupickle.stored_code import bytecode
from gpupickle.stored_code.absent import Builtins, is_absent
from gpupickle.stored_code.functions import wrapping
from gpupickle.stored_code.own import (
    SCRIPT,
    is_code,
    is_own_module,
    is_registered,
    is_written_by_user,
    name_of,
    travels,
)
from gpupickle.stored_code.reach import Reach, Role
from gpupickle.stored_code.source import digest, meaning, redacted, source_of
from gpupickle.stored_code.uses import Use, import_ahead, is_module, uses_of

MAY_DIFFER = "~"  # begins a fact that says nothing of the code, as a cache's or a path's
UNKNOWN = "?"  # begins one that tells only a value's class

_OF_THE_MACHINE = re.compile(
    r"(?i)cuda|gpu|device|avail|^_*ha(s|ve)_|rank$|workers$|flash_att|xformers|use_(flash|apex)"
)
_OF_CUPY = "cupy.", "gpupickle.backends.cupy."
_MOST_ITEMS, _DEEPEST = 64, 4  # that have a fact each
_LARGEST_TENSOR = 1 << 20  # elements; a larger one is not fetched from its device


class Node(NamedTuple):
    name: str
    digests: list[str]
    facts: dict[str, int | str]


class Outline:
    """The outline of one save, which grows as more code is met."""

    def __init__(self, reach: Reach) -> None:
        self.nodes: list[Node] = []
        self._reach = reach
        self._numbers: dict[int, int] = {}
        self._unfilled: list[tuple[Any, Node]] = []

    def number_of(self, code: Any) -> int:
        number = self._number(code)
        self._fill()
        return number

    def facts_of(self, use: Use, role: Role) -> dict[str, int | str]:
        """The facts for one global."""
        facts = dict(self._facts(use, role))
        self._fill()
        return facts

    def _fill(self) -> None:
        while self._unfilled:
            code, node = self._unfilled.pop()
            for use in _compared(code, self._reach.uses(code)):
                node.facts.update(self._facts(use, self._reach.role(code)))

    def _number(self, code: Any) -> int:
        if id(code) not in self._numbers:
            self._numbers[id(code)] = len(self.nodes)
            digests = list(_digests(code))
            # A lone digest may leave out a credential, by which two files can differ.
            facts: dict[str, int | str] = (
                {".<text>": MAY_DIFFER + UNKNOWN} if len(digests) == 1 else {}
            )
            self.nodes.append(Node(".".join(name_of(code)), digests, facts))
            self._unfilled.append((code, self.nodes[-1]))
        return self._numbers[id(code)]

    def _facts(self, use: Use, role: Role) -> Iterator[tuple[str, int | str]]:
        value, secrets = use.value, {}
        if not (is_code(value) or is_module(value) or wrapping(value)):
            look = self._reach.look(use.name, value, role)
            if look.environments or (look.is_data and role is Role.TRAINING):
                yield use.label, MAY_DIFFER + UNKNOWN
                return
            secrets = look.secrets
        is_internal = use.name[:1] == use.name[-1:] == "_"
        is_state = use.name in self._reach.assigned or _OF_THE_MACHINE.search(use.name)
        may_differ = role is Role.TRAINING or is_internal or is_state
        for label, fact in _flattened(use.label, value, secrets):
            if type(fact) is not str:
                yield label, self._number(fact)
            else:  # a library adds objects to the classes that derive from its own
                is_added = fact.startswith(UNKNOWN) and label.startswith(".")
                yield label, MAY_DIFFER + fact if may_differ or is_added else fact


def _compared(code: Any, uses: list[Use]) -> list[Use]:
    """Of a library's wrapper only the user's code within counts, since libraries are upgraded."""
    if type(code) is FunctionType and not wrapping(code) and not is_written_by_user(code):
        return [use for use in uses if travels(use.value)]
    return [use for use in uses if use.name != "__class__"]


def _digests(code: Any) -> Iterator[str]:
    """Digests, any one of which shows a function to be the same: a quick one, and a portable."""
    if type(code) is FunctionType and not wrapping(code) and is_written_by_user(code):
        yield from _digests_of(code.__code__, code.__code__.co_filename, code.__name__)


@functools.lru_cache(maxsize=4096)
def _digests_of(code: CodeType, _filename: str, name: str) -> tuple[str, ...]:
    """No digest is of a credential, which could then be guessed."""
    if source := source_of(code):
        public = redacted(source, name)
        return meaning(public), *([digest(bytecode.raw(code))] if public == source else ())
    secrets = bytecode.credentials_in(code)
    return (digest(bytecode.raw(bytecode.without(code, secrets, name))),)


def _flattened(
    label: str, value: Any, secrets: Collection[Any] = (), depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """A value as labelled parts: each is the user's code, or a text that stands for the rest."""
    cls = type(value)
    items: Iterable[tuple[Any, Any]] = ()
    if cls in ATOMS:
        yield label, _of_atom(value, secrets)
    elif travels(value) and _is_users(value):
        yield label, value
    elif (decorated := _decorated(value)) is not None:
        yield from _flattened(label, decorated, secrets, depth)
    elif name := _name_in_library(value):
        # CuPy's functions have other names than their stand-ins, as "cupy_absolute" has.
        may_differ = type(value).__module__.startswith(_OF_CUPY) or _is_optional(value)
        yield label, MAY_DIFFER * may_differ + f"={name}"
        items = [("", None)] if travels(value) else []  # a closure, whose cells are not known
    elif wrapper := wrapping(value):
        yield label, wrapper[0]
        yield from (x for n, f in enumerate(wrapper[1]) for x in _flattened(f"{label}<{n}>", f))
    elif is_absent(value):
        yield label, MAY_DIFFER + UNKNOWN
    elif issubclass(cls, dict | list | tuple | set | frozenset):
        yield label, f"{cls.__name__} of {len(value)}" if cls is tuple else cls.__name__
        items = _items(value, secrets)
    elif issubclass(cls, (np.ndarray, np.generic, _tensor(), _cupy_array())):
        yield label, _of_array(value)
    elif issubclass(cls, enum.Enum):
        yield label, f"{cls.__name__}.{value._name_}"
    else:
        yield label, UNKNOWN + cls.__name__
        items = _settings(value)
    if travels(cls) and _is_users(cls) and not isinstance(value, type):
        yield f"{label}[<class>]", cls
    if len(items := list(items)) > _MOST_ITEMS or (items and depth >= _DEEPEST):
        is_plain = not secrets and all(key and type(part) in ATOMS for key, part in items)
        yield f"{label}[...]", digest(ascii(items)) if is_plain else UNKNOWN
        return
    for key, part in items:
        yield from _flattened(f"{label}[{key}]", part, secrets, depth + 1) if key else ()
    if not all(key for key, _ in items):
        yield f"{label}[...]", UNKNOWN


def _decorated(value: Any) -> Any:
    """What a kernel was made of. Its name alone would not show that it has changed."""
    inside = rule_for(type(value)).decorated if has_backend(package_of(type(value))) else None
    return inside(value) if inside else None


def _is_optional(code: Any) -> bool:
    """Whether some code is from a package for which a module may have a fallback."""
    module = vars(code).get("__name__") if is_module(code) else getattr(code, "__module__", "")
    return str(module).partition(".")[0] in FUSED_PACKAGES


def _is_users(code: Any) -> bool:
    """Whether some code is the user's, or a wrapper of that, and was not made by a library."""
    module = str(code.__module__)
    is_loaded = type(getattr(code, "__globals__", {}).get("__builtins__")) is Builtins
    is_unknown = module not in sys.modules
    return (
        module == SCRIPT
        or is_own_module(module)
        or is_registered(module)
        or is_loaded
        or is_unknown
    )


def _name_in_library(value: Any) -> str:
    """The last name of a module, class or function. The rest moves from version to version."""
    if is_module(value):
        return str(vars(value).get("__name__"))
    is_named = callable(value) and not (is_absent(value) or wrapping(value) or travels(type(value)))
    name = getattr(value, "__name__", "") if is_named else ""
    return name.rpartition(".")[2] if type(name) is str else ""


def _items(value: Any, secrets: Collection[Any]) -> Iterable[tuple[str, Any]]:
    """A container's items. The key is empty for one that has no key to be known by."""
    if isinstance(value, dict):
        return ((_key(key, secrets), part) for key, part in dict.items(value))
    if isinstance(value, set | frozenset):
        return sorted(((_key(part, secrets), None) for part in value), key=lambda item: item[0])
    return ((str(number), part) for number, part in enumerate(value))


def _key(key: Any, secrets: Collection[Any]) -> str:
    return ascii(key) if type(key) in ATOMS and key not in secrets else ""


def _settings(obj: Any) -> Iterable[tuple[str, Any]]:
    """The attributes of a config, or of a library's object, only its arrays."""
    attributes = attributes_of(obj).items()
    if isinstance(obj, argparse.Namespace | SimpleNamespace) or travels(type(obj)):
        return ((name, part) for name, part in attributes if not name.startswith("_"))
    return ((name, part) for name, part in attributes if type(part) is np.ndarray)


def _of_atom(value: Any, secrets: Collection[Any]) -> str:
    if type(value) in (str, bytes) and value in secrets:
        return MAY_DIFFER + UNKNOWN
    is_of_machine = type(value) is str and (is_device_text(value) or os.path.isabs(value))
    return MAY_DIFFER * is_of_machine + digest(ascii(value))


def _tensor() -> Any:
    return imported("torch", "Tensor") or ()


def _cupy_array() -> Any:
    return imported("cupy", "ndarray") or ()


def _of_array(array: Any) -> str:
    with contextlib.suppress(Exception):  # of a dtype or a layout that NumPy does not have
        if isinstance(array, _tensor()) and array.numel() <= _LARGEST_TENSOR:
            array = array.detach().cpu().numpy()
        elif isinstance(array, _cupy_array()) and array.size <= _LARGEST_TENSOR:
            array = array.get()  # as its stand-in will have it
        if not array.dtype.hasobject and array.flags.c_contiguous:
            return f"{array.shape} {digest(np.asarray(array).reshape(-1).view(np.uint8))}"
    return f"{UNKNOWN}array"


# Comparing

_Pair = tuple[int, Any]  # the number of a saved node, and the program's code in its place


def changes(nodes: list[Node], facts: dict[str, int | str], label: str, value: Any) -> list[str]:
    """The names of all that differs between a saved global and the program's."""
    try:
        return _changes(nodes, facts, label, value)
    except Exception:  # what could be read at the save cannot be now, so it is another thing
        return [label]


def _changes(nodes: list[Node], facts: dict[str, int | str], label: str, value: Any) -> list[str]:
    is_a_node = type(facts.get(label)) is int and is_code(value)  # even if a library made it
    first = {label: value} if is_a_node else dict(_flattened(label, value))
    changed: dict[str, None] = {}

    def compare(owner: str, saved: dict[str, int | str], live: dict[str, Any]) -> Iterator[_Pair]:
        for label, fact in saved.items():
            found = live.get(label)
            if type(fact) is int and not (found is None or type(found) is str):
                yield fact, found
            elif _differs(label, fact, found):
                changed[_full_name(owner, label)] = None

    def compare_code(pair: _Pair) -> Iterator[_Pair]:
        node, code = nodes[pair[0]], pair[1]
        parts = _parts_of_live(code, node)
        changed.update(dict.fromkeys(_own_changes(node, code, parts)))
        return compare(node.name, node.facts, parts)

    reach(compare("", facts, first), compare_code, key=lambda pair: (pair[0], id(pair[1])))
    return list(changed)


def _live(uses: list[Use]) -> dict[str, Any]:
    return dict(part for use in uses for part in _flattened(use.label, use.value))


def _parts_of_live(code: Any, node: Node) -> dict[str, Any]:
    parts = _live(_compared(code, uses_of(code)))
    if type(code) is FunctionType and node.facts.keys() - parts.keys():
        import_ahead(code, is_needed=False)
        return _live(_compared(code, uses_of(code)))
    return parts


def _own_changes(node: Node, code: Any, parts: dict[str, Any]) -> Iterator[str]:
    if node.digests and type(code) is FunctionType:
        is_same = digest(bytecode.raw(code.__code__)) in node.digests
        if not (is_same or set(node.digests).intersection(_digests(code))):
            yield node.name
    elif node.digests:
        yield node.name
    if isinstance(code, type):  # a new method may override another
        for label, part in parts.items():
            if type(part) is not str and label not in node.facts and "[" not in label:
                yield _full_name(node.name, label)


def _differs(label: str, fact: int | str, found: Any) -> bool:
    """An item that only one side has is no change: a cache or a registry fills up with use."""
    if str(fact).startswith(MAY_DIFFER) or (found is None and "[" in label):
        return False
    return type(found) is not str or found.removeprefix(MAY_DIFFER) != fact


def _full_name(owner: str, label: str) -> str:
    label = label.partition("[")[0]
    return owner + label.partition("<")[0].rstrip(".") if label.startswith(".") else label


def summary(nodes: list[Node], number: int) -> tuple[str, bool]:
    """A digest of all that a node reaches, and whether that leaves out no value."""

    def used_by(each: int) -> list[int]:
        return [fact for fact in nodes[each].facts.values() if type(fact) is int]

    order: dict[Any, int] = {x: n for n, x in enumerate(reach([number], used_by, key=int))}
    parts = [
        (name, digests, [(label, order.get(fact, fact)) for label, fact in facts.items()])
        for name, digests, facts in map(nodes.__getitem__, order)
    ]
    texts = (str(fact) for each in order for fact in nodes[each].facts.values())
    return digest(ascii(parts)), not any(t.lstrip(MAY_DIFFER).startswith(UNKNOWN) for t in texts)
