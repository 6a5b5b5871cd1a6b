"""The versions that a file records, and how they differ from those here."""

import contextlib
import functools
import platform
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpupickle.environment.distributions import Distribution, distribution_of, release_of
from gpupickle.errors import DamagedFileError, LoadError, UnsafeError
from gpupickle.imports import file_of, is_third_party
from gpupickle.version import __version__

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
        except (DamagedFileError, UnsafeError):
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
