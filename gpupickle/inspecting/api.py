"""`inspect` and `verify`: what a file holds and needs, and whether it is whole."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from gpupickle.arrays.lazy import record_of_host
from gpupickle.arrays.library import kind_of
from gpupickle.arrays.payloads import overlapping
from gpupickle.backends.fused.names import definition_of, is_covered_module
from gpupickle.errors import warn
from gpupickle.files.open import File, StorageOptions
from gpupickle.format.example import StoredExample
from gpupickle.imports import is_present, is_third_party
from gpupickle.inspecting.summary import summary, verdict
from gpupickle.inspecting.survey import Survey
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.loading.detect import open_checkpoint
from gpupickle.unpickling.allowed import ALLOWED
from gpupickle.unpickling.other_versions import unproven

_DILLS_MAIN = "__builtin__", "__main__"  # which a load takes for the script's globals


def inspect(
    file: File, *, storage_options: StorageOptions = None, limits: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Describe a file, without importing or calling anything that it names.

    The result is what ``gpupickle inspect --json`` prints. Its keys are "file", "bytes",
    "containers", "writer", "distributions", "unproven", "objects", "summary", "arrays", "devices",
    "names", "needs", "imports", "missing", "unsafe", "bytecode", "code", "stored_modules",
    "globals", "left_behind", "may_need_gpu", "example" and "verdict". The file holds the "names",
    and a load without a GPU imports the "needs".
    """
    with open_checkpoint(file, storage_options) as source:
        checkpoint = Checkpoint(source, limits=limits)
        arrays = checkpoint.arrays()
        rows, devices = _describe(arrays)
        overview = summary(checkpoint.objects, arrays)
        survey = Survey(checkpoint, set(map(kind_of, devices)))
        example = stored_example(checkpoint)
    session, findings = checkpoint.session, checkpoint.session.findings
    versions = findings.versions
    names = {name for name in session.names.resolved if name[0].partition(".")[0] != "gpupickle"}
    needed = {name for name in session.names.needed if name[0].partition(".")[0] != "gpupickle"}
    missing = {
        name for name in needed - {_DILLS_MAIN} if not (survey.holds(*name) or _is_here(*name))
    }
    if any(row["library"] == "torch" for row in rows) and not is_present("torch", "Tensor"):
        missing.add(("torch", "Tensor"))
    imports = sorted(filter(is_third_party, survey.imports))
    absent = [x for x in imports if x in survey.needed_imports and not _is_here(x, "__name__")]
    report = {
        "file": source.name,
        "bytes": source.size,
        "containers": findings.containers,
        "writer": versions.writer,
        "distributions": [each._asdict() for each in versions.distributions],
        "unproven": [
            {"name": each.name, "writer": each.writer, "here": each.here}
            for each in unproven(versions, example is not None)
        ],
        "objects": len(checkpoint.objects),
        "summary": overview,
        "arrays": rows,
        "devices": devices,
        "names": _dotted(names),
        "needs": _dotted(needed),
        "imports": imports,
        "missing": sorted([*_dotted(missing), *absent]),
        "unsafe": sorted({*_dotted(needed - ALLOWED), *findings.code}),
        "bytecode": survey.bytecode,
        **survey.listing.report(),
        "may_need_gpu": survey.gpu_needs,
        "example": example and example.method,
    }
    return {**report, "verdict": verdict(report)}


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
    with open_checkpoint(file, storage_options) as source:
        checkpoint = Checkpoint(source, progress=progress, limits=limits)
        checkpoint.check()
    if not checkpoint.session.findings.checksums:
        warn(f"{source.name} is well-formed, but its format has no checksums to test its values by")
    return checkpoint.session.findings.checksums


def stored_example(checkpoint: Checkpoint) -> StoredExample | None:
    """The example of a file's first object, which is the one that `load` gives."""
    data = checkpoint.session.findings.example_of(checkpoint.objects[0])
    return None if data is None else StoredExample.decode(data)


def _is_here(module: str, qualname: str) -> bool:
    """Whether a load finds a name, if only as a redirect's plain form of it."""
    is_covered = is_covered_module(module) and (
        qualname == "__name__" or definition_of(module, qualname) is not None
    )
    return is_covered or is_present(module, qualname)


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
