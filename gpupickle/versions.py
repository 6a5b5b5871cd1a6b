"""Which distributions are installed, and the versions that a file records of them."""

import contextlib
import functools
import itertools
import json
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpupickle.errors import (
    DamagedFileError,
    DeviceError,
    LoadError,
    OtherAnswersError,
    TooLargeError,
    UnsafeError,
)
from gpupickle.imports import file_of, is_present, is_third_party
from gpupickle.version import __version__

# Find the distribution that installed a module, without importing it.
# `importlib.metadata.packages_distributions` would slow every first save by up to a second, misses
# most wheels on Python 3.10, and cannot look at another interpreter's folders.


class Distribution(NamedTuple):
    package: str  # as it is imported, such as "sklearn"
    name: str  # as pip knows it, such as "scikit-learn"
    version: str


def installed_by(module: str, file: str) -> Distribution | None:
    """The distribution that put a module's file where it is."""
    path = Path(file)
    depth = module.count(".") + (path.name.partition(".")[0] == "__init__")
    if depth >= len(path.parents):
        return None
    folder, package = path.parents[depth], module.partition(".")[0]
    record_line = f"\n{path.relative_to(folder).as_posix()},"
    likeliest = _distributions(name=package, path=[str(folder)])
    for found in itertools.chain(likeliest, _distributions(path=[str(folder)])):
        if record := found.read_text("RECORD"):
            is_owner = record_line in f"\n{record}"
        else:  # an egg, or a system's package
            is_owner = package in (found.read_text("top_level.txt") or "").split()
        if is_owner:
            return _described(package, found)
    return None


def editable_of(module: str, file: str, search_path: Sequence[str]) -> Distribution | None:
    """The distribution that is installed in editable mode from the project that has this file."""
    package, path = module.partition(".")[0], Path(file).absolute()
    roots = {folder.as_uri() for folder in path.parents[: module.count(".") + 3]}
    for found in _distributions(path=list(search_path)):
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and origin["url"].rstrip("/") in roots:
            listed = found.read_text("top_level.txt")
            if listed is None or package in listed.split():
                return _described(package, found)
    return None


def distribution_of(
    module: str, file: str | None, search_path: Sequence[str] | None = None
) -> Distribution | None:
    """The distribution of a module, or None if it is a local one that nothing installed."""
    if file is None:
        return None
    return installed_by(module, file) or editable_of(module, file, search_path or sys.path)


def unlabelled(version: str) -> str:
    """A version without the label of its build, as in "2.5.1+cu121". pip needs none."""
    return version.partition("+")[0]


def _distributions(**where: Any) -> Any:
    from importlib import metadata  # which takes long to import, and no sound load needs

    return metadata.distributions(**where)


def _described(package: str, found: Any) -> Distribution | None:
    fields = found.metadata.json
    name, version = fields.get("name"), fields.get("version")
    return Distribution(package, str(name), str(version)) if name and version else None


# The versions that a file records, and how they differ from those here.

ENV_ADVICE = "To use it as it was saved, build the writer's environment: gpupickle env FILE DIR"

_NOT_PACKAGES = ("gpupickle", "python", "pickle protocol")  # among a writer's versions
# What a library's models use without naming it, and what an environment should therefore match.
_COMPANIONS = {"sklearn": ("scipy", "pandas")}

_installed_by = functools.cache(installed_by)  # what is imported stays as it was


class Difference(NamedTuple):
    """A package that has another version here than the writer's."""

    package: str
    name: str  # for pip, if that is known
    writer: str
    here: str | None
    is_installed: bool  # by a distribution, and so is not the user's own

    def __str__(self) -> str:
        here = f"here {self.here}" if self.here else "not installed here"
        return _as_text(f"{self.name:.100} {self.writer:.100} ({here})")


@dataclass
class Versions:
    writer: dict[str, str] = field(default_factory=dict)  # by the names that are imported
    distributions: list[Distribution] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # the packages whose classes it uses
    companions: list[Distribution] = field(default_factory=list)  # others that the writer had

    @classmethod
    def of(cls, modules: Iterable[str], of_classes: Iterable[str] = ()) -> "Versions":
        """The versions of Python, of gpupickle, and of those modules that have been imported."""
        modules = set(filter(is_third_party, modules))
        distributions = distributions_of(modules)
        installed = {each.package: each.version for each in distributions}
        writer = {"gpupickle": __version__, "python": platform.python_version()}
        for package in sorted({module.partition(".")[0] for module in modules}):
            if version := _stated_version(package) or installed.get(package):
                writer[package] = version
        classes = sorted({module.partition(".")[0] for module in of_classes} & installed.keys())
        companions = [
            Distribution(name, name, version)
            for package in classes
            for name in _COMPANIONS.get(package, ())
            if name not in writer and (version := _stated_version(name))
        ]
        return cls(writer, distributions, classes, companions)

    def update(self, other: "Versions") -> None:
        self.writer.update(other.writer)
        self.distributions[:] = sorted({*self.distributions, *other.distributions})
        self.classes[:] = sorted({*self.classes, *other.classes})
        self.companions[:] = sorted({*self.companions, *other.companions})

    def packages(self) -> list[str]:
        return [package for package in self.writer if package not in _NOT_PACKAGES]

    def difference(self, package: str) -> Difference | None:
        """How one of the writer's packages differs here, if it does. Nothing is imported."""
        written, here = self.writer[package], _stated_version(package)
        if here and unlabelled(here) == unlabelled(written):
            return None  # which is known without the slow look at what is installed
        recorded = next((each for each in self.distributions if each.package == package), None)
        file = file_of(package)
        found = installed_by(package, file) if file else None
        if recorded and not file and is_present(package, "__name__"):
            found = _named(recorded)
        if found and not here:  # a package may state another version than its distribution does
            written, here = recorded.version if recorded else written, found.version
        if unlabelled(here) == unlabelled(written) if here else file or package in sys.modules:
            return None
        known = recorded or found
        return Difference(package, known.name if known else package, written, here, bool(found))

    def differences(self) -> Iterator[str]:
        """Describe each version that is another here."""
        python = self.writer.get("python", platform.python_version())
        if python.split(".")[:2] != list(platform.python_version_tuple()[:2]):
            yield str(Difference("python", "Python", python, platform.python_version(), True))
        yield from map(str, filter(None, map(self.difference, self.packages())))

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Add the versions that differ to the error of a load, since they are often its cause."""
        try:
            yield
        except (DamagedFileError, DeviceError, OtherAnswersError, TooLargeError, UnsafeError):
            raise
        except LoadError as error:
            if differing := ", ".join(self.differences()):
                advice = "" if ENV_ADVICE in str(error) else f"\n{ENV_ADVICE}"
                error.args = (f"{error}{advice}\nIt was written with other versions: {differing}.",)
            raise


def _as_text(words: str) -> str:
    """Escape whatever in a file's words a terminal would act on."""
    return words if words.isprintable() else ascii(words)


def _named(recorded: Distribution) -> Distribution | None:
    """The same distribution here, for a namespace package, which has no file to tell by."""
    named = _distributions(name=recorded.name) if recorded.name else ()
    return next((_described(recorded.package, found) for found in named), None)


def distributions_of(modules: Iterable[str]) -> list[Distribution]:
    """The distributions of those modules that have been imported.

    An editable one is the user's own, and on an index its name may well be a stranger's.
    """
    owners = filter(None, map(_owner, filter(is_third_party, modules)))
    return sorted({found for owner in set(owners) if (found := _installed_by(*owner))})


def _owner(module: str) -> tuple[str, str] | None:
    """The outermost package of a module that is no mere namespace, and its file."""
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        name = ".".join(parts[:length])
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str):
            return name, file
    return None


def _stated_version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    return str(version) if isinstance(version, str) else None
