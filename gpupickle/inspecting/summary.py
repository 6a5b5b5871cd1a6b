"""What a file holds, at a glance: its class or keys, its counters, and the size of each part."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray, record_of_host
from gpupickle.arrays.library import is_host
from gpupickle.errors import DamagedFileError
from gpupickle.imports import dotted_name
from gpupickle.inspecting.kinds import CODE, MODULE, NATIVE, NESTED, SETTING
from gpupickle.inspecting.survey import CUPY
from gpupickle.loading.array_files import NamedArrays
from gpupickle.objects.attributes import ATOMS, vars_of
from gpupickle.objects.stubs import ARGS, ENTRIES, Missing
from gpupickle.packages import FUSED_PACKAGES
from gpupickle.registry import TWINS_IN
from gpupickle.stored_code.load import PYTHON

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
    if isinstance(root, NamedArrays):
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


# Say what is known of a file and what to do about it, without having run any of it.

_OR_STUB = 'or for its arrays load it with missing="stub"'


def verdict(report: dict[str, Any]) -> str:
    if any(name.startswith("Keras") for name in report["containers"]):
        return "a Keras model; open it with gpupickle.keras.load_model, or run gpupickle convert"
    topics = _of_arrays, _of_twins, _of_gpu_needs, _of_code, _of_versions
    return "; ".join([*(clause for topic in topics for clause in topic(report)), _of_check(report)])


def _of_arrays(report: dict[str, Any]) -> Iterator[str]:
    gpus = [device for device in report["devices"] if not is_host(device)]
    if "gpupickle" in report["containers"] and gpus:
        yield "its arrays load on any device"
    elif not gpus:
        yield "none of its arrays is on a GPU"
    else:
        yield f"needs {', '.join(gpus)}"
        yield f"{loader_of(report['containers'])}.load will fail without a GPU"
        if not _without_twins(report):
            yield "run gpupickle convert"


def _without_twins(report: dict[str, Any]) -> set[str]:
    """Which of cuML and cuDF the file needs themselves, even after a conversion."""
    return {need["what"] for need in report["may_need_gpu"] if need["kind"] == MODULE} & {*TWINS_IN}


def _of_twins(report: dict[str, Any]) -> Iterator[str]:
    named = {name.partition(".")[0] for name in report["names"]}
    for package in sorted(named & TWINS_IN.keys() - _without_twins(report)):
        twin = TWINS_IN[package]
        yield f"without a GPU, load and convert turn its {package} objects into those of {twin}"


def _of_gpu_needs(report: dict[str, Any]) -> Iterator[str]:
    needs = report["may_need_gpu"]
    kinds = {need["kind"] for need in needs}
    modules = {need["what"] for need in needs if need["kind"] == MODULE}
    if kinds & {SETTING, CODE} or modules & {*CUPY, *FUSED_PACKAGES}:
        yield "its code may ask for a GPU, which gpupickle.load redirects"
    if NESTED in kinds:
        yield "it nests a file of GPU arrays, so open it with gpupickle.load, not with pickle"
    if others := sorted(modules - {*CUPY, *FUSED_PACKAGES}):
        yield f"it uses {', '.join(others)}, which may not work without a GPU"
    if NATIVE in kinds:
        yield "a library's own data names a GPU, and that library may or may not need one"


def _of_code(report: dict[str, Any]) -> Iterator[str]:
    if pythons := sorted({*report["bytecode"].values()} - {PYTHON}):
        yield f"its stored code runs only on {', '.join(pythons)}, so use that, {_OR_STUB}"
    if missing := [name for name in report["missing"] if name.partition(".")[0] not in CUPY]:
        count = f"{len(missing)} name{'s' * (len(missing) > 1)}"
        packages = {name.partition(".")[0] for name in missing}
        known = [row["name"] for row in report["distributions"] if row["package"] in packages]
        remedy = (
            f"install {', '.join(known)}" if len(known) == len(packages) else "provide the code"
        )
        yield f"lacks {count} here, so {remedy}, {_OR_STUB}"


def _of_versions(report: dict[str, Any]) -> Iterator[str]:
    if changes := ["{name} {writer} (here {here})".format(**row) for row in report["unproven"]]:
        outcome = "load replays its example" if report["example"] else "load warns"
        yield f"it was saved with {', '.join(changes)}, which is unproven, so {outcome}"
        yield "gpupickle env builds the writer's environment"


def _of_check(report: dict[str, Any]) -> str:
    if report["example"]:
        return "nothing was run, and gpupickle check replays its example"
    return "nothing was run, and gpupickle check tries the load"


def loader_of(containers: list[str]) -> str:
    """The module whose own `load` is for such a file."""
    loaders = {"torch": "torch", "joblib": "joblib", "npy": "numpy", "npz": "numpy"}
    kinds = (name.partition(" ")[0] for name in containers)
    return next((loaders[kind] for kind in kinds if kind in loaders), "pickle")
