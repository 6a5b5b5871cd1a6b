"""Choose between the code in a file and the program's own, for one load."""

import importlib
import json
import weakref
from typing import Any

from gpupickle.errors import MissingCodeError, as_damage, listing, warn
from gpupickle.imports import imported
from gpupickle.stored_code.absent import Absent, SavedModule, absent
from gpupickle.stored_code.annex import Annex
from gpupickle.stored_code.load import ORIGINALS
from gpupickle.stored_code.makers import MAKERS
from gpupickle.stored_code.outline import Node, changes, summary
from gpupickle.unpickling.session import Doubt, Session

_FOR_CHANGED = 'Pass code="saved" for the code in the file, or code="live" to accept the change.'

# The classes that earlier loads have built, by their token and the summary of their outline.
_RECEIVED: "weakref.WeakValueDictionary[tuple[Any, ...], type]" = weakref.WeakValueDictionary()


class Program:
    """The code that one load runs. It follows the table in docs/code.rst."""

    makers = MAKERS

    def __init__(self, session: Session) -> None:
        self.session = session
        self._choice = session.options.code
        self.annexes: list[Annex] = []  # the latest first
        self._reading: list[Node] = []  # the outline of the annex whose graph is running
        self._outlines: dict[tuple[str, ...], list[Node]] = {}
        self._built: dict[tuple[Any, ...], type] = {}
        self._fixed: dict[str, type] = {}  # by token
        self._modules: dict[str, Any] = {}  # the program's, or None
        self._keys: dict[int, tuple[Any, ...]] = {}  # of those that later loads may share
        self._is_whole = True  # whether all that the code names has been found
        self._opening: set[tuple[str, str]] = set()

    def lacking(self, message: str, origin: tuple[str, str] | None = None) -> Absent:
        made, self._is_whole = absent(message), False
        made._origin, made._stayed_behind = origin, False
        return made

    def nodes(self, pieces: tuple[str, ...]) -> list[Node]:
        if pieces and pieces not in self._outlines:
            with as_damage("the outline of the stored code is not valid"):
                self._outlines[pieces] = [Node(*x) for piece in pieces for x in json.loads(piece)]
        return self._outlines[pieces] if pieces else self._reading

    def imported(self, name: str) -> Any:
        """The program's module of a name, or None if it has none that works."""
        if name not in self._modules:
            try:
                self._modules[name] = self.session.need.importing(importlib.import_module, name)
            except (Exception, SystemExit):
                self._modules[name] = None
        return self._modules[name]

    # Classes that are stored by value

    def class_for(
        self, module: str, qualname: str, token: str, nodes: list[Node], number: int | None
    ) -> Any:
        """The class to use, if the saved one need not be built. An old file has no outline."""
        if token in self._fixed:
            return self._fixed[token]
        if self._choice != "saved":
            is_of_a_module = "." in token
            if is_of_a_module:
                self.imported(module)
            found = ORIGINALS.get(token), imported(module, qualname)
            differences: list[str] = []
            for cls in (each for each in found if isinstance(each, type)):
                if number is None or self._choice == "live":
                    return cls
                name = f"{module}.{qualname}"
                differences = changes(nodes, {name: number}, name, cls)
                if is_of_a_module or not any(x.startswith(f"{module}.") for x in differences):
                    self._note("changed", differences)
                    return cls
            self._note("overruled", differences)
        key, is_shared = self._key(token, nodes, number)
        return self._built.get((key, number), _RECEIVED.get(key) if is_shared else None)

    def fix_classes(self) -> None:
        """Give what is read next, an example's arguments, the very classes that the model has."""
        self._fixed = {key[0]: cls for (key, _), cls in self._built.items()}

    def note_class(self, cls: type, token: str, nodes: list[Node], number: int | None) -> None:
        key, is_shared = self._key(token, nodes, number)
        self._built[key, number] = cls
        if is_shared:
            self._keys[id(cls)] = key

    def share(self, cls: type) -> None:
        """As with cloudpickle, let a class that comes again unchanged be the same class."""

        def keep() -> None:
            if self._is_whole and not self.session.findings.changed:
                _RECEIVED.setdefault(self._keys[id(cls)], cls)

        if id(cls) in self._keys:
            self.session.at_end(keep)

    def _key(self, token: str, nodes: list[Node], number: int | None) -> tuple[Any, bool]:
        """What tells a class from another, and whether it does so across loads."""
        digest, is_exact = ("", False) if number is None else summary(nodes, number)
        # A class that comes with placed arrays may hold some, and so belongs to its own load.
        is_own = self.session.placer.placement.has_placed or self.session.options.rename
        return (token, digest, self._choice), is_exact and not is_own

    # What the graph has by name

    def find(self, module: str, qualname: str) -> Any:
        """The saved code of a name, or NotImplemented if it is to be imported."""
        if (module, qualname) == ("importlib", "import_module"):
            return self.module if any(annex.modules for annex in self.annexes) else NotImplemented
        name = qualname.partition(".")[0]
        annex = next((each for each in self.annexes if each.holds(module, name)), None)
        if annex is None or (module, name) in self._opening:
            return NotImplemented
        is_here = self._choice != "saved" and self.imported(module)
        if is_here and imported(module, qualname) is not None:
            self._compare(annex, module, name)
            return NotImplemented
        self._opening.add((module, name))
        try:
            found = self._open(annex, module, [name])
            for each in qualname.split("."):
                found = getattr(found, each)
            return found
        except (MissingCodeError, AttributeError) as error:
            self.session.names.note_missing(f"{module}.{qualname}", _reason(error))
            return NotImplemented
        finally:
            self._opening.discard((module, name))

    def module(self, name: str) -> Any:
        """The program's module if it has all that the file takes from it, or else the file's."""
        annex = next((each for each in self.annexes if name in each.exports), None)
        if annex is None:
            return self.session.need.importing(importlib.import_module, name)
        family = [each for each in annex.exports if f"{each}.".startswith(f"{name}.")]
        wanted = [(module, each) for module in family for each in annex.exports[module]]
        is_here = self._choice != "saved" and all(list(map(self.imported, family)))
        if is_here and all(hasattr(self.imported(module), each) for module, each in wanted):
            for module, each in wanted:
                self._compare(annex, module, each)
            return self.imported(name)
        for module, names in annex.exports.items():  # one of them may be another's attribute
            self._open(annex, module, list(names))
        return self._open(annex, name, [])

    def _compare(self, annex: Annex, module: str, name: str) -> None:
        if self._choice == "auto":
            facts, live = annex.exports[module][name], getattr(self.imported(module), name)
            self._note("changed", changes(annex.nodes, facts, f"{module}.{name}", live))

    def _open(self, annex: Annex, module: str, names: list[str]) -> SavedModule:
        """A saved module, with at least these of its names."""
        self._reading = annex.nodes
        namespace, definitions = annex.contents(self.session)[module]
        for name in names:
            definitions[name].get()
        return SavedModule(namespace)

    # Saying so

    def _note(self, kind: str, names: list[str]) -> None:
        """Have the load end with one warning. If the program's code runs, an example must pass."""
        findings = self.session.findings
        is_first = not (findings.changed or findings.overruled)
        if not (new := [name for name in names if name not in getattr(findings, kind)]):
            return
        getattr(findings, kind).extend(new)
        if kind == "changed":
            findings.doubts.append(Doubt(_changed(new), _FOR_CHANGED, warns=False))
        if is_first:
            self.session.at_end(self._warn)

    def _warn(self) -> None:
        findings, remarks = self.session.findings, []
        if names := findings.overruled:
            remarks.append(
                f"the file and this program differ in {listing(names, show=ascii)}, so the file's "
                'code is used. For the program\'s, pass code="live"'
            )
        if findings.changed:
            remarks.append(f"{_changed(findings.changed)}. {_FOR_CHANGED}")
        warn("\n".join(remarks))


def _changed(names: list[str]) -> str:
    return f"this program's code is used, in which {listing(names, show=ascii)} changed"


def _reason(error: Exception) -> str:
    """The part of an error that follows the name of what is needed."""
    return str(error).partition(", ")[2] if str(error).startswith("it needs") else str(error)
