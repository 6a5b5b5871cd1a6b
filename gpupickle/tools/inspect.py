"""`inspect` and `verify`: what a file holds and needs, and whether it is whole."""

import ctypes
import platform
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from gpupickle.arrays.devices import is_host, kind_of
from gpupickle.arrays.lazy import record_of_host
from gpupickle.arrays.payloads import overlapping
from gpupickle.errors import warn
from gpupickle.files.open import File, StorageOptions, open_source
from gpupickle.imports import is_present
from gpupickle.loading.contents import Contents
from gpupickle.unpickling.allowed import ALLOWED


def inspect(
    file: File, *, storage_options: StorageOptions = None, limits: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Describe a file, without importing or calling anything that it names.

    The result is what ``gpupickle inspect --json`` prints. Its keys are "file", "bytes",
    "containers", "writer", "objects", "arrays", "devices", "names", "missing", "unsafe" and
    "verdict".
    """
    with open_source(file, storage_options) as source:
        contents = Contents(source, limits=limits)
        rows, devices = _describe(contents.arrays())
    session, findings = contents.session, contents.session.findings
    names = {name for name in session.names.resolved if name[0].partition(".")[0] != "gpupickle"}
    needed = {name for name in session.names.needed if name[0].partition(".")[0] != "gpupickle"}
    missing = {name for name in needed if not is_present(*name)}
    if any(row["library"] == "torch" for row in rows) and not is_present("torch", "Tensor"):
        missing.add(("torch", "Tensor"))
    report = {
        "file": source.name,
        "bytes": source.size,
        "containers": findings.containers,
        "writer": findings.writer,
        "objects": len(contents.objects),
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
    with open_source(file, storage_options) as source:
        contents = Contents(source, progress=progress, limits=limits)
        contents.check()
    if not contents.session.findings.checksums:
        warn(f"{source.name} is well-formed, but its format has no checksums to test its values by")
    return contents.session.findings.checksums


def _dotted(names: Iterable[tuple[str, str]]) -> list[str]:
    return sorted(map(".".join, names))


def _describe(arrays: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """A row for each array, and the bytes on each device, with those that are shared once."""
    records = list(map(record_of_host, arrays.values()))
    rows = [
        {
            "name": name,
            "shape": list(array.shape),
            "dtype": layout.dtype if layout.dtype[0].isalpha() else str(array.dtype),
            "bytes": array.nbytes,
            "library": library,
            "device": device,
            "tied_to": None,
        }
        for (name, array), (layout, library, device, *_) in zip(
            arrays.items(), records, strict=True
        )
    ]
    totals: Counter[Any] = Counter()
    for members, low, high in overlapping(records):
        first, *others = (rows[number] for number in members)
        for row in others:
            row["tied_to"] = first["name"]
        totals[first["device"]] += min(high - low, sum(records[n].layout.nbytes for n in members))
    return rows, dict(sorted(totals.items()))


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
    """Whether a device is present. This asks the driver, since no framework may be imported."""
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
