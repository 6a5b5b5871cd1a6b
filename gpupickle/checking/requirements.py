"""Turn the distributions that a file records into requirements for this machine."""

import platform
import re
import sys
from collections.abc import Iterable, Mapping

from gpupickle.unpickling.upgrades import release
from gpupickle.versions import unlabelled

_NAME = re.compile(r"[a-z0-9]([a-z0-9._-]{0,200}[a-z0-9])?", re.ASCII | re.IGNORECASE)
_VERSION = re.compile(
    r"(\d+!)?\d+(\.\d+)*(\.\*|(\.?(a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?)", re.ASCII
)

# The versions that a library's releases before some one need, but did not know to ask for.
_BOUNDS = [
    ("scikit-learn", "1.7", {"pandas": "3"}),
    ("scikit-learn", "1.4", {"numpy": "2", "scipy": "1.12", "pandas": "2.2"}),
    ("scikit-learn", "1.1", {"numpy": "1.24", "scipy": "1.11", "pandas": "2"}),
    ("transformers", "5", {"peft": "0.18"}),
    ("transformers", "4.52", {"peft": "0.16"}),
    ("transformers", "4.47", {"peft": "0.14"}),
    ("transformers", "4.42", {"peft": "0.12"}),
    ("transformers", "4.36", {"peft": "0.7"}),
    ("transformers", "4.32", {"peft": "0.5"}),
]
# What takes the place of a distribution where there is no GPU, at the same version.
_CPU_BUILDS = {
    "faiss-gpu": "faiss-cpu",
    "onnxruntime-gpu": "onnxruntime",
    "paddlepaddle-gpu": "paddlepaddle",
    "tensorflow-gpu": "tensorflow",
}
# These work without a GPU, but have a smaller build for PCs from some release on.
_SMALLER_BUILDS = {"tensorflow": "2.1", "xgboost": "2.1.1"}
# These have no build for the CPU. A load does their work with the distributions beside them.
_ONLY_FOR_GPUS = {
    r"cuml(-cu\d+)?": ["scikit-learn"],
    r"cudf(-cu\d+)?": ["pandas"],
    r"cupyx?(-.+)?": ["scipy"],
    r"nvidia-.+|cuda-.+|jax-(cuda|rocm).+|.+-cu1\d|tensorrt": [],
    # Triton's interpreter needs no GPU, but it is built only for Linux.
    **(
        {r"pytorch-triton(-rocm)?|triton-rocm": ["triton"]}
        if sys.platform == "linux"
        else {r"(pytorch-)?triton(-rocm)?": []}
    ),
    r"apex|flash-attn|pycuda|transformer-engine|xformers": [],
}

Pins = dict[str, str | None]  # versions by the names of distributions. None leaves the choice open


def requirement(name: str, version: str | None, below: str | None = None) -> str | None:
    """A line for an installer, or None if the text could be more than a name and a version.

    The text comes from a file, and must never be read as an option, a URL or a path. Even
    "a.whl" is a path, so a name loses its dots, as it does on an index.
    """
    version = version and unlabelled(version)
    if not _NAME.fullmatch(name) or (version is not None and not _VERSION.fullmatch(version)):
        return None
    return name.replace(".", "-") + (f"=={version}" if version else f"<{below}" if below else "")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def upper_bounds(pins: Mapping[str, str | None]) -> dict[str, str]:
    """The first release that is too new, for distributions whose version a file may not record."""
    bounds = {}
    for name, before, its in _BOUNDS:
        if (version := pins.get(name)) and release(version) < release(before):
            bounds.update(its)
    return bounds


def for_cpu(pins: Pins) -> tuple[Pins, list[str]]:
    """The same distributions for a machine that has no GPU, and the names of those left out."""
    kept: Pins = {}
    left_out = []
    for name, version in pins.items():
        if (instead := _instead_of(name)) is None:
            kept[_cpu_build(name, version)] = version
        else:
            left_out.append(name)
            kept = dict.fromkeys(instead) | kept
    return kept, left_out


def is_only_for_gpus(name: str) -> bool:
    return _instead_of(name) is not None


def _instead_of(name: str) -> Iterable[str] | None:
    return next((its for names, its in _ONLY_FOR_GPUS.items() if re.fullmatch(names, name)), None)


def _cpu_build(name: str, version: str | None) -> str:
    name = _CPU_BUILDS.get(name, name)
    is_pc = sys.platform != "darwin" and platform.machine().lower() in ("x86_64", "amd64")
    if (
        is_pc
        and name in _SMALLER_BUILDS
        and release(version or "") >= release(_SMALLER_BUILDS[name])
    ):
        return f"{name}-cpu"
    return name
