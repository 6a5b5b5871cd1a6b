"""What a file holds, at a glance: its class or keys, its counters, and the size of each part."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray, record_of_host
from gpupickle.errors import DamagedFileError
from gpupickle.imports import dotted_name
from gpupickle.loading.hdf5 import Named
from gpupickle.objects.attributes import ATOMS, vars_of
from gpupickle.objects.stand_ins import ARGS, ENTRIES, Missing

_LONGEST_TEXT = 60
_MOST_SCALARS = 100
_COUNTER = re.compile(r"(.*_)?(epoch|step|iter|iteration|update)s?")


def summary(objects: list[Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    root = objects if len(objects) > 1 else objects[0]
    entries = _entries(root)
    is_mapping = isinstance(root, dict) or ENTRIES in vars_of(root)
    scalars = zip(range(_MOST_SCALARS), _scalars(entries), strict=False)
    return {
        "class": _class_of(root),
        "keys": list(entries) if is_mapping else [],
        "scalars": dict(item for _, item in scalars),
        "parts": _parts(arrays, entries),
        "total": _size(list(arrays.values())),
    }


def _class_of(root: Any) -> str:
    if isinstance(root, Named):
        return "dict"
    is_array = isinstance(root, np.ndarray | LazyArray)
    return "array" if is_array else dotted_name(root).removeprefix("builtins.")


def _entries(obj: Any) -> dict[str, Any]:
    """A dict's items, or an object's public attributes."""
    if isinstance(obj, Missing):
        attributes = {name: value for name, value in vars(obj).items() if name[:1] != "_"}
        obj = vars(obj).get(ENTRIES, attributes)
    items = obj.items() if isinstance(obj, dict) else ()
    return {str(key) if type(key) in ATOMS else dotted_name(key): value for key, value in items}


def _scalars(entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The small values at the top, and the counters one level down, as in ``meta.epoch``."""
    for name, value in entries.items():
        is_in_state_dict = "." in name and type(value) not in ATOMS
        if not is_in_state_dict and (scalar := _scalar(value)) is not None:
            yield name, scalar
        for key, inner in _entries(value).items():
            if _COUNTER.fullmatch(key) and (scalar := _scalar(inner)) is not None:
                yield f"{name}.{key}", scalar


def _scalar(value: Any) -> Any:
    """A value as JSON holds it, if it is a number or a short text."""
    if isinstance(value, Missing) and type(value).__module__.startswith(("numpy", "torch")):
        is_number = type(value).__name__.startswith(("float", "int", "uint", "Tensor.", "requires"))
        value = next(iter(vars(value).get(ARGS, ())), None) if is_number else None
    if isinstance(value, np.ndarray | np.generic | LazyArray) and not value.shape:
        with contextlib.suppress(DamagedFileError):  # which is for `verify` to report
            value = np.asarray(value).item()
    if type(value) is float:
        return value if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return str(value) if len(value) <= _LONGEST_TEXT else None
    return value if isinstance(value, int) and value.bit_length() <= 64 else None


def _parts(arrays: Mapping[str, Any], entries: dict[str, Any]) -> list[dict[str, Any]]:
    """Group the arrays by the first step of their names."""
    dotted = [key for key in entries if "." in key and key not in arrays]  # as "policy.pth" is
    groups = defaultdict(list)
    for name, array in arrays.items():
        holders = (key for key in dotted[:_MOST_SCALARS] if name.startswith(f"{key}."))
        groups[next(holders, name.partition(".")[0])].append(array)
    return [{"name": name, **_size(group)} for name, group in groups.items()]


def _size(arrays: list[Any]) -> dict[str, int]:
    """Count some arrays. One that is there under several names has its values counted once."""
    records = {(r.memory, r.start, r.layout.nbytes): r for r in map(record_of_host, arrays)}
    return {
        "arrays": len(arrays),
        "parameters": sum(math.prod(record.layout.shape) for record in records.values()),
        "bytes": sum(record.layout.nbytes for record in records.values()),
    }
