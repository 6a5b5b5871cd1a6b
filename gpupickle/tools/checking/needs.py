"""What loading and predicting need: distributions, and local modules that would not ship."""

import functools
import os
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from typing import Any

from gpupickle.environment.distributions import (
    Distribution,
    distribution_of,
    installed_by,
    release_of,
)
from gpupickle.environment.versions import Versions
from gpupickle.imports import file_of, is_third_party
from gpupickle.registry import has_backend
from gpupickle.tools.checking.process import Facts


class Needs:
    """The packages that a file names, and those that the user's code imports."""

    def __init__(self, facts: Facts, named: Collection[str], recorded: Versions) -> None:
        self._facts, self._named, self._recorded = facts, named, recorded
        self._files: dict[str, str | None] = {**facts.get("places", {}), **facts.get("files", {})}
        for error in facts.get("errors", ()):  # a module that failed is no longer among the files
            for frame in error["frames"]:
                if frame["function"] == "<module>":
                    self._files.setdefault(frame["module"], frame["file"])
        self.is_users = functools.cache(self._is_users)

    def _is_users(self, package: str) -> bool:
        """Whether a package is the user's own: no installer has copied it there."""
        if not is_third_party(package):
            return package == "__main__"
        files = {m: f for m, f in self._files.items() if f and m.partition(".")[0] == package}
        return not any(installed_by(*item) for item in files.items())

    def _modules(self) -> list[str]:
        errors = self._facts.get("errors", ())
        named = {*self._named, *(e["lacks"].partition(".")[0] for e in errors if e["lacks"])}
        imported = self._facts.get("files", {})
        found = {module for module in imported if module in named}
        if errors or "finished" not in self._facts:  # the load may never have come to the others
            found |= {package for package in named if self._files.get(package) != ""}
        imports = self._facts.get("imports", ())
        found |= {m for _, m, _ in imports if "." in m and m.partition(".")[0] in named}
        for package in (pending := [*{m.partition(".")[0] for m in found}, "__main__"]):  # it grows
            # A library declares what it needs, and only tries the rest; but a call may need more.
            stages = ["call"] if not has_backend(package) else []
            stages += ["load", "call"] if self.is_users(package) else []
            new = {m for by, m, stage in imports if by == package and stage in stages} - found
            found |= new
            pending += {module.partition(".")[0] for module in new}
        return sorted(filter(is_third_party, found))

    def report(self) -> dict[str, Any]:
        rows, local = {}, []
        if "places" not in self._facts:  # the interpreter never got to look
            return {"distributions": [], "requirements": [], "local_modules": []}
        for module in self._modules():
            file = self._files.get(module)
            here = distribution_of(module, file, self._facts.get("search_path"))
            if not here and (file or self._was_local(module)):
                local.append({"module": module, "file": file})
            elif (row := self._row(module, here))["name"] not in rows:
                rows[row["name"] or module] = row
        if ours := self._gpupickle():
            rows["gpupickle"] = ours
        ordered = [rows[name] for name in sorted(rows, key=str.lower)]
        return {
            "distributions": ordered,
            "requirements": list(_requirements(ordered)),
            "local_modules": local,
        }

    def _written_with(self, module: str, name: str | None = None) -> Distribution | None:
        """The writer's distribution. A namespace has several, so the one called `name` is best."""
        package = module.partition(".")[0]
        candidates = [each for each in self._recorded.distributions if each.package == package]
        return min(candidates, key=lambda each: each.name != name, default=None)

    def _was_local(self, module: str) -> bool:
        """Whether an absent module is one that nothing had installed, for the writer or for us."""
        if self._written_with(module) or distribution_of(module, file_of(module)):
            return False
        is_beside_us = file_of(module) or PathFinder.find_spec(module, [os.getcwd()])
        return bool(is_beside_us or (self._recorded.distributions and module in self._named))

    def _row(self, module: str, here: Distribution | None) -> dict[str, Any]:
        written = self._written_with(module, here and here.name)
        known = written or here or distribution_of(module, file_of(module))
        version = written.version if written else self._recorded.writer.get(module)
        return _row(module, known and known.name, version, here and here.version)

    def _gpupickle(self) -> dict[str, Any] | None:
        """A file that plain pickle has opened does not need us."""
        here = self._facts.get("gpupickle") or None
        if not here and self._facts.get("loaded"):
            return None
        return _row("gpupickle", "gpupickle", self._recorded.writer.get("gpupickle"), here)


def _row(module: str, name: str | None, written: str | None, here: str | None) -> dict[str, Any]:
    if here is None:
        status = "absent"
    else:
        status = "differs" if written and release_of(written) != release_of(here) else "present"
    return {"module": module, "name": name, "writer": written, "here": here, "status": status}


def _requirements(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Lines for pip. A name is never guessed, since anyone may own the one that is likeliest."""
    for row in rows:
        version = row["writer"] or row["here"]
        if row["name"] is None:
            yield f"# whichever distribution has the module {row['module']!a}"
        elif not all(map(_is_one_word, (row["name"], version or "0"))):
            yield f"# {row['name']!a} {version!a}"
        else:
            yield row["name"] + (f"=={release_of(version)}" if version else "")


def _is_one_word(text: str) -> bool:
    """Whether text from a file can be only a name or a version, and no option or URL."""
    return text.isascii() and text[:1].isalnum() and all(c.isalnum() or c in "._-+!" for c in text)
