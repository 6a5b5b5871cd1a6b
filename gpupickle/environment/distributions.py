"""Find the distribution that installed a module, without importing it.

`importlib.metadata.packages_distributions` would slow every first save by up to a second, misses
most wheels on Python 3.10, and cannot look at another interpreter's folders.
"""

import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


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
