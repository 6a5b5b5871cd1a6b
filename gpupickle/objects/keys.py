"""`key=`: take one part out of a checkpoint, live or made of stand-ins."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from gpupickle.errors import OptionError, listing
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.find_arrays import named_arrays
from gpupickle.objects.stand_ins import ENTRIES, Missing
from gpupickle.objects.walk import parts_of

_MOST_LISTED = 6


def part_at(root: Any, key: str) -> Any:
    """What a dotted path leads to. Where it ends in a prefix of names, a dict without that."""
    if not isinstance(key, str):
        raise OptionError(f"key must be a dotted path such as 'state_dict', not {key!r}")
    obj, rest = root, key.removesuffix(".")
    while rest:
        children = _children(obj)
        if found := under(children, rest):
            return found
        steps = [name for name in children if f"{rest}.".startswith(f"{name}.")]
        if not steps:
            break
        step = max(steps, key=len)
        obj, rest = children[step], rest[len(step) + 1 :]
    if not rest:
        return obj
    arrays = named_arrays(obj)  # a library may have names of its own for an object's parts
    if rest in arrays:
        return arrays[rest]
    if found := under(arrays, rest):
        return found
    reached = key.removesuffix(".").removesuffix(rest)
    parts = describe_parts(arrays, reached)
    raise OptionError(f"there is nothing at the key {key!r}; {reached[:-1] or 'it'} has {parts}")


def under(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose names go on from `prefix`, without it."""
    start = f"{prefix}." if prefix else ""
    return {name[len(start) :]: value for name, value in named.items() if name.startswith(start)}


def describe_parts(names: Iterable[str], start: str = "") -> str:
    """Say in one line which keys some arrays lie under. `start` goes before each."""
    counts = Counter(start + name.partition(".")[0] for name in names)
    parts = [f"{key!r:.60} ({n:,} array{'s' * (n > 1)})" for key, n in counts.most_common()]
    return listing(parts, _MOST_LISTED, str) if parts else "no arrays"


def _children(obj: Any) -> dict[str, Any]:
    """An object's items and attributes by name, with a torch module's submodules among them."""
    attributes = attributes_of(obj)
    tables = [
        attributes.get("_modules"),
        attributes.get(ENTRIES) if isinstance(obj, Missing) else None,
    ]
    holders = [obj, *(table for table in tables if isinstance(table, dict))]
    return {part.name: part.value for holder in holders for part in parts_of(holder) if part.name}
