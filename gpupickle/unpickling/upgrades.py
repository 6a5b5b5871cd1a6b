"""Change the states that another release of a library wrote into those that this one needs.

A backend lists what each release changed, in a table of `Upgrade` rows. A load passes a state
through the rows that lie between the writer's release and the one that is installed.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gpupickle.errors import LoadError
from gpupickle.imports import dotted_name, imported, is_importable, package_of
from gpupickle.objects.stubs import Missing, is_packed
from gpupickle.registry import BACKENDS, Change, ReplaceWith, Upgrade, Upgrades
from gpupickle.versions import ENV_ADVICE

Release = tuple[int, ...]


class CannotUpgrade(Exception):
    """What a row raises, with the reason, for a state that would not give its old answers."""


def refusal(what: str, why: str, package: str, written: str | None) -> LoadError:
    """The error for something that cannot work with the version of `package` that is here."""
    table = BACKENDS.named(package).upgrades
    name = (table and table.distribution) or package
    return LoadError(
        f"{what}, saved with {f'{name} {written}' if written else f'another {name}'}, "
        f"cannot work with {name} {_installed(package)}: {why}.\n" + ENV_ADVICE
    )


def is_proven(package: str, written: str, here: str) -> bool:
    """Whether tests show that such a file gives its old answers here, or else is refused."""
    table = BACKENDS.named(package).upgrades
    if table is None:
        return False
    oldest, newest = map(release, table.proven)
    ends = release(written), release(here)
    is_known = all(oldest <= end and end[: len(newest)] <= newest for end in ends)
    return is_known and (table.goes_back or ends[0] <= ends[1])


def release(version: str) -> Release:
    """The numbers of a version, to compare: (1, 4, 1) for "1.4.1.post1", and none for nonsense."""
    numbers = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


class Upgrader:
    """Applies the tables, in one load."""

    def __init__(self) -> None:
        self.writer: dict[str, str] = {}  # each package's version, as far as the file has told
        self._rows: dict[type, list[tuple[str, Upgrades, list[Upgrade]]]] = {}

    def is_due(self, writer: Mapping[str, str]) -> bool:
        """Whether any row applies to a file with these versions, which has to be trusted."""
        return any(
            _changes(table.rows, written, _installed(package))
            for package, written in writer.items()
            if written != _installed(package)
            and (table := BACKENDS.named(package).upgrades)
            and is_importable(package)
        )

    def rows_for(self, cls: type) -> list[tuple[str, Upgrades, list[Upgrade]]]:
        """Each package that has rows for a class or its bases, with its table and those rows."""
        if cls not in self._rows:
            self._rows[cls] = []
            # A stub keeps the old state, and so can be saved again and upgraded later.
            bases = () if issubclass(cls, Missing) else cls.__mro__
            for package in dict.fromkeys(map(package_of, bases)):
                table = BACKENDS.named(package).upgrades
                names = [f".{dotted_name(base)}" for base in bases if package_of(base) == package]
                if table and (rows := [row for row in table.rows if _is_for(row, names)]):
                    self._rows[cls].append((package, table, rows))
        return self._rows[cls]

    def __call__(self, obj: Any, state: Any) -> Any:
        """Return the state that `obj` needs here, or a `ReplaceWith`."""
        if is_packed(state):  # a `PortableNet` comes back with it, unpacked
            return state
        for package, table, rows in self.rows_for(type(obj)):
            if type(stated := table.version_in(state)) is str:
                self.writer[package] = stated
            written = self.writer.get(package)
            for change in _changes(rows, written, _installed(package)):
                try:
                    state = change(obj, state)
                except CannotUpgrade as reason:
                    what = f"its {type(obj).__name__}"
                    raise refusal(what, str(reason), package, written) from None
                if type(state) is ReplaceWith:
                    return state
        return state


def _installed(package: str) -> str:
    return str(imported(package, "__version__"))


def _is_for(row: Upgrade, names: list[str]) -> bool:
    endings = tuple(f".{name}" for name in row.classes.split())
    return any(name.endswith(endings) for name in names)


def _changes(rows: Iterable[Upgrade], written: str | None, here: str) -> list[Change]:
    """What is to be done to a state of the `written` version, in order. None may be any."""
    if written == here:
        return []
    old, new = release(written or ""), release(here)
    forth: list[Change] = []
    back: list[Change] = []
    for row in rows:
        changed_in = release(row.release)
        if row.change and (not row.release or old < changed_in <= new):
            forth.append(row.change)
        if row.undo and new < changed_in and (changed_in <= old or not old):
            back.insert(0, row.undo)
    return back + forth
