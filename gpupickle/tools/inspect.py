"""`inspect` and `verify`: what a file holds and needs, and whether it is whole."""

import ctypes
import platform
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.devices import is_host, kind_of
from gpupickle.arrays.memory import address_of
from gpupickle.errors import DamagedFileError, warn
from gpupickle.files.limits import Limits
from gpupickle.files.open import File, StorageOptions, open_source
from gpupickle.format.strides import Array, Layout, extent
from gpupickle.imports import is_present
from gpupickle.loading import detect
from gpupickle.unpickling.allowed import ALLOWED
from gpupickle.unpickling.options import Policy
from gpupickle.unpickling.session import Session


def inspect(
    file: File, *, storage_options: StorageOptions = None, limits: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Describe a file, without importing or calling anything that it names.

    The result is what ``gpupickle inspect --json`` prints. Its keys are "file", "bytes",
    "containers", "writer", "objects", "arrays", "devices", "names", "missing", "unsafe" and
    "verdict".
    """
    session = Session(Policy(inert=True, values=False, limits=Limits.of(limits)))
    with open_source(file, storage_options) as source:
        contents = detect.read_all(source, session)
    findings, arrays = session.findings, detect.arrays_in(contents)
    rows, devices = _describe(arrays)
    names = {name for name in session.names if not name[0].startswith("gpupickle.")}
    needed = {name for name in session.needed if not name[0].startswith("gpupickle.")}
    missing = {name for name in needed if not is_present(*name)}
    if any(row["library"] == "torch" for row in rows) and not is_present("torch", "Tensor"):
        missing.add(("torch", "Tensor"))
    report = {
        "file": source.name,
        "bytes": source.size,
        "containers": findings.containers,
        "writer": findings.writer,
        "objects": findings.objects,
        "arrays": rows,
        "devices": devices,
        "names": _dotted(names),
        "missing": _dotted(missing),
        "unsafe": sorted({*_dotted(needed - ALLOWED), *findings.code}),
    }
    return {**report, "verdict": _verdict(report)}


def verify(
    file: File,
    *,
    progress: bool = False,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> list[str]:
    """Check a file's structure and every checksum in it, and run nothing that it names.

    Damage raises a `DamagedFileError`, which names the arrays that it lies in.

    :returns: the kinds of checksum. With none, there is a warning: values may be wrong unseen.
    """
    policy = Policy(
        inert=True, values=False, verifies=True, progress=progress, limits=Limits.of(limits)
    )
    session = Session(policy)
    with open_source(file, storage_options) as source:
        contents = detect.read_all(source, session)
        if damaged := session.findings.damaged:
            arrays = detect.arrays_in(contents).items()
            names = [n for n, a in arrays if any(np.may_share_memory(a, d) for d in damaged)]
            raise DamagedFileError.in_arrays(names, "a storage")
    if not session.findings.checksums:
        warn(f"{source.name} is well-formed, but its format has no checksums to test its values by")
    return session.findings.checksums


def _dotted(names: Iterable[tuple[str, str]]) -> list[str]:
    return sorted(map(".".join, names))


def _describe(arrays: dict[str, Array]) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """A row for each array, and the bytes on each device, with those that are shared once."""
    rows: list[dict[str, Any]] = []
    spans = defaultdict(list)
    for number, (name, array) in enumerate(arrays.items()):
        entry = getattr(array, "entry", None)
        layout = entry.layout if entry else Layout.of(array)
        memory, start = (entry.payload, entry.offset) if entry else (None, address_of(array))
        low, high, _, _ = extent(layout)
        spans[memory].append((start + low, start + high, number))
        rows.append(
            {
                "name": name,
                "shape": list(array.shape),
                "dtype": layout.dtype if layout.dtype[0].isalpha() else str(array.dtype),
                "bytes": array.nbytes,
                "library": getattr(array, "library", "numpy"),
                "device": getattr(array, "device", "cpu"),
                "tied_to": None,
            }
        )
    totals: Counter[str] = Counter()
    for group in (group for each in spans.values() for group in _overlapping(each)):
        first, *others = (rows[number] for number in sorted(span[2] for span in group))
        for row in others:
            row["tied_to"] = first["name"]
        reach = max(span[1] for span in group) - group[0][0]
        totals[first["device"]] += min(reach, sum(row["bytes"] for row in (first, *others)))
    return rows, dict(sorted(totals.items()))


def _overlapping(spans: list[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
    groups: list[list[tuple[int, int, int]]] = []
    end = 0
    for span in sorted(spans):
        if not groups or span[0] >= end or span[0] == span[1]:
            groups.append([])
        groups[-1].append(span)
        end = max(end, span[1]) if len(groups[-1]) > 1 else span[1]
    return groups


def _verdict(report: dict[str, Any]) -> str:
    found = report["containers"]
    if any(name.startswith("Keras") for name in found):
        return "a Keras model; open it with gpupickle.keras.load_model, or run gpupickle convert"
    gpus = [device for device in report["devices"] if not is_host(device)]
    loader = _loader(found)
    clauses = []
    if "gpupickle" in found:
        clauses.append("portable: needs no GPU")
    elif not gpus:
        clauses.append("needs no GPU")
    else:
        clauses.append(f"needs {', '.join(gpus)}")
        libraries = {row["library"] for row in report["arrays"]} - {"numpy"}
        works = all(map(_is_here, gpus)) and all(is_present(name, "__name__") for name in libraries)
        clauses.append(f"{loader} will fail {'without a GPU' if works else 'here'}")
        clauses.append("run gpupickle convert")
    if report["missing"]:
        count = len(report["missing"])
        clauses.append(
            f'lacks {count} name{"s" * (count > 1)} here, so load it with missing="stub"'
        )
    return "; ".join(clauses)


def _loader(found: list[str]) -> str:
    loaders = {"torch": "torch", "joblib": "joblib", "npy": "numpy", "npz": "numpy"}
    kinds = (name.partition(" ")[0] for name in found)
    return next((loaders[kind] for kind in kinds if kind in loaders), "pickle") + ".load"


def _is_here(device: str) -> bool:
    """Ask the driver, since no framework may be imported for this."""
    if kind_of(device) != "cuda":
        return kind_of(device) == "mps" and (sys.platform, platform.machine()) == (
            "darwin",
            "arm64",
        )
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    except (OSError, AttributeError):
        return False
    index = device.partition(":")[2]
    return not failed and index.isdigit() and int(index) < count.value
