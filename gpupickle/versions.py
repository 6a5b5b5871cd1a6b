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

from gpupickle.errors import DamagedFileError, LoadError, OtherAnswersError, UnsafeError
from gpupickle.imports import file_of, is_third_party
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


def release_of(version: str) -> str:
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

_distribution_of = functools.cache(distribution_of)  # what is imported stays as it was


@dataclass
class Versions:
    writer: dict[str, str] = field(default_factory=dict)  # by the names that are imported
    distributions: list[Distribution] = field(default_factory=list)

    @classmethod
    def of(cls, modules: Iterable[str]) -> "Versions":
        """The versions of Python, of gpupickle, and of those modules that have been imported."""
        modules = set(filter(is_third_party, modules))
        distributions = distributions_of(modules)
        installed = {each.package: each.version for each in distributions}
        writer = {"gpupickle": __version__, "python": platform.python_version()}
        for package in sorted({module.partition(".")[0] for module in modules}):
            if version := _stated_version(package) or installed.get(package):
                writer[package] = version
        return cls(writer, distributions)

    def update(self, other: "Versions") -> None:
        self.writer.update(other.writer)
        self.distributions[:] = sorted({*self.distributions, *other.distributions})

    def differences(self) -> Iterator[str]:
        """Describe each version that is another here. Nothing is imported."""
        python = self.writer.get("python", platform.python_version())
        if python.split(".")[:2] != list(platform.python_version_tuple()[:2]):
            yield f"Python {python} (here {platform.python_version()})"
        recorded = {name: Distribution(name, name, v) for name, v in self.writer.items()}
        recorded |= {each.package: each for each in self.distributions}
        for package, name, version in recorded.values():
            if package in ("python", "pickle protocol"):
                continue
            found = distribution_of(package, file_of(package))
            here = _stated_version(package)
            if found and (here is None or recorded[package] in self.distributions):
                here = found.version
            if here is not None and release_of(here) != release_of(version):
                yield f"{name} {version} (here {here})"
            elif not file_of(package) and package not in sys.modules:
                yield f"{name} {version} (not installed here)"

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Add the versions that differ to the error of a load, since they are often its cause."""
        try:
            yield
        except (DamagedFileError, OtherAnswersError, UnsafeError):
            raise
        except LoadError as error:
            if differing := ", ".join(self.differences()):
                error.args = (f"{error}\nIt was written with other versions: {differing}.",)
            raise


def distributions_of(modules: Iterable[str]) -> list[Distribution]:
    """The distributions of those modules that have been imported."""
    owners = filter(None, map(_owner, filter(is_third_party, modules)))
    return sorted({found for owner in set(owners) if (found := _distribution_of(*owner))})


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
