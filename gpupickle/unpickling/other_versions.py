"""Find the libraries that have another version than the writer's, and no proven upgrade."""

import sys
from collections.abc import Container, Iterator
from typing import Any

from gpupickle.imports import package_of
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import Doubt, Session
from gpupickle.unpickling.upgrades import is_proven, release
from gpupickle.versions import ENV_ADVICE, Difference, Distribution, Versions

_OPEN_THEIR_OLD_FILES = ("torch", "numpy")


def note_stated_version(session: Session, obj: Any, state: Any) -> None:
    """Take the writer's version of a library from a state, for a file that has no header."""
    package, versions = package_of(type(obj)), session.findings.versions
    if package in versions.writer or (table := BACKENDS.named(package).upgrades) is None:
        return
    if type(version := table.version_in(state)) is str:
        stated = Distribution(package, table.distribution or package, version)
        versions.update(Versions({package: version}, [stated], [package]))


def unproven(
    versions: Versions, has_example: bool, among: Container[str] | None = None
) -> Iterator[Difference]:
    """The libraries whose installed version may give other answers than the writer's.

    One that lends the model only functions or arrays is worth a replay, but not a warning.
    """
    for package in versions.packages():
        is_used = has_example or package in versions.classes
        if is_used and (among is None or package in among):
            difference = versions.difference(package)
            if difference and difference.is_installed and _is_risky(difference):
                yield difference


def _is_risky(difference: Difference) -> bool:
    package, _, written, here, _ = difference
    old, new = release(written)[:2], release(str(here))[:2]
    is_harmless = old == new != () or (old < new and package in _OPEN_THEIR_OLD_FILES)
    return not (is_harmless or is_proven(package, written, str(here)))


def doubts_of(versions: Versions, has_example: bool) -> Iterator[Doubt]:
    """The doubts about a model that has been loaded, and so has imported its libraries."""
    for each in unproven(versions, has_example, among=sys.modules):
        cause = f"it was saved with {each}, and that change is unproven"
        yield Doubt(cause, ENV_ADVICE, warns=each.package in versions.classes)
