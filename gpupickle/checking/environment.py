"""Build the environment that wrote a file, with uv, and check the file in it."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gpupickle
from gpupickle.checking.api import check
from gpupickle.checking.known import Known, local_path, read_known
from gpupickle.checking.requirements import (
    Pins,
    canonical,
    for_cpu,
    is_only_for_gpus,
    requirement,
    upper_bounds,
)
from gpupickle.errors import GPUPickleError, LoadError, OptionError, require, warn
from gpupickle.files.open import File
from gpupickle.imports import file_of
from gpupickle.versions import installed_by

# gpupickle itself is copied and never asked of an index, so its requirements are listed here.
OUR_REQUIREMENTS = (
    *("cloudpickle>=3.0", "ml-dtypes>=0.4", "numpy>=1.22"),
    *("rich>=13", "xxhash>=3.0", "zlib-ng>=0.5"),
)
_OLDEST_PYTHON, _NEWEST_PYTHON = 8, 15  # the minor versions that are tried
_OUR_OLDEST_PYTHON = 10
# What reading each kind of file takes, by the first word of its container.
_READERS = {"zstd": "zstandard", "lz4": "lz4", "HDF5": "h5py", "Keras": "h5py", "MLflow": "pyyaml"}
# Packages that we know by their names for pip, for a file that records none.
_OWN_NAMES = {
    **{name: name for name in ("jax", "numpy", "pandas", "polars", "scipy", "torch")},
    **{name: name for name in ("joblib", "lightgbm", "torchvision", "transformers", "xgboost")},
    "sklearn": "scikit-learn",
}
_TORCH_VARIABLE = "UV_TORCH_BACKEND"
_WITHOUT_TORCHS_INDEX = (
    "uv asks PyTorch's own index for that build of torch. If it is out of reach, set "
    f"{_TORCH_VARIABLE} to nothing, and uv takes the build that your usual index has."
)
_LAST_WORDS = 12  # lines of uv's


class BuildError(GPUPickleError):
    """uv could not make an environment."""


class Plan:
    """What is to be installed for a file. Making a plan runs nothing, and asks no index."""

    def __init__(self, known: Known, has_gpu: bool) -> None:
        self.has_gpu = has_gpu
        self.pythons = _pythons(known)  # the minor versions that may have written it, best first
        self.left_out: list[str] = []  # the distributions that are only for GPUs
        self.unknown: list[str] = []  # the modules whose distribution is not known
        self.guesses = known.guesses
        self._known = known
        self._pins: Pins = {"transformers": f"{self.guesses[0]}.*"} if self.guesses else {}
        kinds = (container.partition(" ")[0] for container in known.containers)
        self._pin(dict.fromkeys(_READERS[kind] for kind in kinds if kind in _READERS))
        self.add({*known.packages, *(each.package for each in known.versions.distributions)})

    @property
    def python(self) -> str:
        return f"3.{self.pythons[0]}"

    @property
    def has_gpupickle(self) -> bool:
        return self.pythons[0] >= _OUR_OLDEST_PYTHON

    @property
    def torch_build(self) -> str:
        """Which of torch's builds uv is to take. If it is empty, the one on the usual index."""
        return os.environ.get(_TORCH_VARIABLE, "auto" if self.has_gpu else "cpu")

    def add(self, packages: Iterable[str]) -> bool:
        """Take in the distributions of more packages. Returns whether any is new."""
        before = len(self._pins)
        for package in sorted({*packages} - {"gpupickle", *self.unknown}):
            if pins := self._distributions_of(package):
                self._pin(pins)
            else:
                self.unknown.append(package)
        return len(self._pins) > before

    def guess_again(self) -> bool:
        """Take the next release of transformers that fits the file, if there is one."""
        if has_more := len(self.guesses) > 1:
            self.guesses = self.guesses[1:]
            self._pins["transformers"] = f"{self.guesses[0]}.*"
        return has_more

    def requirements(self) -> list[str]:
        bounds = upper_bounds(self._pins)
        lines = {n: str(requirement(n, v, bounds.get(n))) for n, v in self._pins.items()}
        if not self.has_gpupickle:
            return sorted({*lines.values(), self._known.loader} - {"pickle"})
        ours = (line for line in OUR_REQUIREMENTS if line.partition(">")[0] not in lines)
        return [*sorted(lines.values()), *ours]

    def constraints(self, *, exact: bool = True) -> list[str]:
        """Versions for whatever those bring along. Without `exact`, only the bounds."""
        others = self._others() if exact else {}
        bounds = upper_bounds(self._pins)
        names = sorted(name for name in {*others, *bounds} if not self._pins.get(name))
        return [*filter(None, (requirement(n, others.get(n), bounds.get(n)) for n in names))]

    def _others(self) -> Pins:
        pins: Pins = {
            canonical(each.name): each.version for each in self._known.versions.companions
        }
        return pins if self.has_gpu else for_cpu(pins)[0]

    def _distributions_of(self, package: str) -> Pins:
        """The writer's, or else by its name here. A name is never guessed: anyone may own it."""
        versions = self._known.versions
        for recorded in versions.distributions, versions.companions:
            if its := [each for each in recorded if each.package == package]:
                return {each.name: each.version for each in its}
        if here := (file := file_of(package)) and installed_by(package, file):
            return {here.name: versions.writer.get(package)}
        if not self.has_gpu and is_only_for_gpus(canonical(package)):
            return {package: None}  # to be left out, and to bring what does its work
        return {_OWN_NAMES[package]: versions.writer.get(package)} if package in _OWN_NAMES else {}

    def _pin(self, pins: Pins) -> None:
        for name, version in pins.items():
            if requirement(name, version) is None:
                raise LoadError(
                    f"nothing is installed for a file that asks for {name!a:.100} "
                    f"{version!a:.100}, which is not the name and version of a distribution"
                )
        pins = {canonical(name): version for name, version in pins.items()}
        pins.pop("gpupickle", None)
        if not self.has_gpu:
            pins, left_out = for_cpu(pins)
            self.left_out = sorted({*self.left_out, *left_out})
        for name, version in pins.items():
            self._pins[name] = self._pins.get(name) or version


def _pythons(known: Known) -> list[int]:
    """By the header, or else by the stored bytecode. If neither tells, this one comes first."""
    stated, here = known.versions.writer.get("python"), sys.version_info[1]
    if stated is not None and not re.fullmatch(r"3\.\d\d?\.[\w+]+", stated, re.ASCII):
        raise LoadError(f"it asks for Python {stated!a:.100}, which is not a version of Python 3")
    words = stated or " ".join(known.bytecode.values())
    told = {int(minor) for minor in re.findall(r"(?<![\d.])3\.(\d\d?)\b", words, re.ASCII)}
    if not words:
        return [*range(here, _OLDEST_PYTHON - 1, -1), *range(here + 1, _NEWEST_PYTHON + 1)]
    if usable := sorted((minor for minor in told if minor >= _OLDEST_PYTHON), reverse=True):
        return sorted(usable, key=lambda minor: minor != here)
    raise LoadError(
        f"it needs {stated or min(known.bytecode.values())!a:.100}, which uv cannot install"
    )


def has_gpu() -> bool:
    """Whether NVIDIA's driver lists a GPU. The frameworks that could tell may not be installed."""
    if (tool := shutil.which("nvidia-smi")) is None:
        return False
    return subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")


def build(file: File, folder: str, show: Callable[[Plan], object]) -> dict[str, Any]:
    """Make a virtual environment in `folder`, and return what ``gpupickle env --json`` prints.

    The plan is given to `show` before anything is installed, and again whenever it grows.
    """
    home = Path(folder).expanduser().absolute()
    if os.path.lexists(home) and (not home.is_dir() or any(home.iterdir())):
        raise OptionError(f"{folder} exists: name a folder that is new or empty")
    python = str(home / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    with local_path(file) as (name, path):
        plan = Plan(read_known(path, name), has_gpu())
        _choose_python(plan)
        show(plan)
        with _removed_on_failure(home):
            _uv(plan, "venv", "--no-project", "--python", plan.python, str(home))
            _install(plan, python)
            if plan.has_gpupickle:
                _copy_gpupickle(python)
        while not (report := check(path, python=python))["ok"] and _learn(plan, report):
            show(plan)
            _install(plan, python)
    return {
        "file": name,
        "ok": report["ok"],
        "folder": str(home),
        "interpreter": python,
        "python": report["python"]["here"],
        "requirements": plan.requirements(),
        "left_out": plan.left_out,
        "check": {**report, "file": name},
    }


def _learn(plan: Plan, report: dict[str, Any]) -> bool:
    """Change a plan by a check that has failed. Returns whether there is more to try.

    Only running the user's own modules shows what they import, and only a load shows that a
    release of transformers is too old to have one of the file's classes.
    """
    rows = report["distributions"]
    if plan.add(row["module"].partition(".")[0] for row in rows if row["status"] == "absent"):
        return True
    lacks_a_class = not report["loaded"] and "transformers" in report["failure"]["message"]
    return lacks_a_class and plan.guess_again()


def _choose_python(plan: Plan) -> None:
    """Of the Pythons that may have written the file, take the first for which all has wheels."""
    candidates = plan.pythons
    for minor in candidates if candidates[1:] else ():
        plan.pythons = [minor]
        lines = "\n".join([*plan.requirements(), *plan.constraints(exact=False)])
        options = "--python-version", plan.python, "--only-binary", ":all:"
        with contextlib.suppress(BuildError):
            _uv(plan, "pip", "compile", *options, "-", given=lines)
            return
    plan.pythons = candidates[:1]


def _install(plan: Plan, python: str) -> None:
    options = "--python", python, "--constraint", "-"
    command = "pip", "install", *options, "--", *plan.requirements()
    exact, loose = plan.constraints(), plan.constraints(exact=False)
    try:
        _uv(plan, *command, given="\n".join(exact))
    except BuildError:
        if exact == loose:
            raise
        _uv(plan, *command, given="\n".join(loose))
        warn("the writer's versions of what those bring along cannot all be had, so they are open")


def _uv(plan: Plan, *arguments: str, given: str = "") -> None:
    """Run uv, which takes its index and the rest from the user's own settings."""
    command = require("uv", "gpupickle env").find_uv_bin(), *arguments
    settings = {**os.environ, _TORCH_VARIABLE: plan.torch_build}
    if not plan.torch_build:
        del settings[_TORCH_VARIABLE]
    done = subprocess.run(command, input=given.encode(), env=settings, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").splitlines()
        is_torchs = plan.torch_build and re.search(r"\btorch", "".join(said))
        advice = [_WITHOUT_TORCHS_INDEX] if is_torchs else []
        raise BuildError("\n".join(["uv failed:", *said[-_LAST_WORDS:], *advice]))


def _copy_gpupickle(python: str) -> None:
    ask = python, "-I", "-X", "utf8", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"
    site = Path(subprocess.check_output(ask, encoding="utf-8").rstrip("\n"))
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(gpupickle.__path__[0], site / "gpupickle", ignore=ignore, dirs_exist_ok=True)


@contextlib.contextmanager
def _removed_on_failure(home: Path) -> Iterator[None]:
    """Leave a new or empty folder as it was if the block fails, so that it can be tried again."""
    existed = home.exists()
    try:
        yield
    except BaseException:
        shutil.rmtree(real := home.resolve(), ignore_errors=True)
        if existed:
            real.mkdir(exist_ok=True)
        raise
