"""Say what is known of a file and what to do about it, without having run any of it."""

from collections.abc import Iterator
from typing import Any

from gpupickle import stored
from gpupickle.arrays.devices import is_host
from gpupickle.tools.inspecting.survey import CODE, CUPY, MODULE, NATIVE, NESTED, SETTING

_OR_STUB = 'or for its arrays load it with missing="stub"'


def verdict(report: dict[str, Any]) -> str:
    if any(name.startswith("Keras") for name in report["containers"]):
        return "a Keras model; open it with gpupickle.keras.load_model, or run gpupickle convert"
    clauses = *_of_arrays(report), *_of_gpu_needs(report), *_of_code(report), _of_check(report)
    return "; ".join(clauses)


def _of_arrays(report: dict[str, Any]) -> Iterator[str]:
    gpus = [device for device in report["devices"] if not is_host(device)]
    if "gpupickle" in report["containers"] and gpus:
        yield "its arrays load on any device"
    elif not gpus:
        yield "none of its arrays is on a GPU"
    else:
        yield f"needs {', '.join(gpus)}"
        yield f"{_loader(report['containers'])} will fail without a GPU"
        yield "run gpupickle convert"


def _of_gpu_needs(report: dict[str, Any]) -> Iterator[str]:
    needs = report["may_need_gpu"]
    kinds = {need["kind"] for need in needs}
    modules = {need["what"] for need in needs if need["kind"] == MODULE}
    if kinds & {SETTING, CODE} or modules & {*CUPY}:
        yield "its code may ask for a GPU, so load it with redirect=True"
    if NESTED in kinds:
        yield "it nests a file of GPU arrays, so open it with gpupickle.load, not with pickle"
    if others := sorted(modules - {*CUPY}):
        yield f"it uses {', '.join(others)}, which may not work without a GPU"
    if NATIVE in kinds:
        yield "a library's own data names a GPU, and that library may or may not need one"


def _of_code(report: dict[str, Any]) -> Iterator[str]:
    if pythons := sorted({*report["bytecode"].values()} - {stored.PYTHON}):
        yield f"its stored code runs only on {', '.join(pythons)}, so use that, {_OR_STUB}"
    if missing := [name for name in report["missing"] if name.partition(".")[0] not in CUPY]:
        count = f"{len(missing)} name{'s' * (len(missing) > 1)}"
        packages = {name.partition(".")[0] for name in missing}
        known = [row["name"] for row in report["distributions"] if row["package"] in packages]
        remedy = (
            f"install {', '.join(known)}" if len(known) == len(packages) else "provide the code"
        )
        yield f"lacks {count} here, so {remedy}, {_OR_STUB}"


def _of_check(report: dict[str, Any]) -> str:
    if report["example"]:
        return "nothing was run, and gpupickle check replays its example"
    return "nothing was run, and gpupickle check tries the load"


def _loader(found: list[str]) -> str:
    loaders = {"torch": "torch", "joblib": "joblib", "npy": "numpy", "npz": "numpy"}
    kinds = (name.partition(" ")[0] for name in found)
    return next((loaders[kind] for kind in kinds if kind in loaders), "pickle") + ".load"
