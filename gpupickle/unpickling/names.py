"""What the names in a file stand for, in one load."""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpupickle.errors import DeviceError, MissingCodeError
from gpupickle.imports import (
    file_of,
    import_name,
    imported,
    is_importable,
    is_present,
    name_of_code,
)
from gpupickle.objects.recipes import Name
from gpupickle.objects.stubs import make_stub
from gpupickle.registry import BACKENDS, NAME_RULES
from gpupickle.unpickling.options import LoadOptions
from gpupickle.versions import ENV_ADVICE, installed_by

if TYPE_CHECKING:
    from gpupickle.unpickling.need import Need

# The name that each of the backends' classes and functions has taken the place of.
REPLACED_NAMES: "weakref.WeakKeyDictionary[Any, Name]" = weakref.WeakKeyDictionary()

_WITHOUT_CUPY = "CuPy is not installed. With redirect=True, code that imports it runs on NumPy.\n"
# The functions by which a pickle has a module as a value.
_IMPORTERS = (
    "importlib.import_module",
    "cloudpickle.cloudpickle.subimport",
    "dill._dill._import_module",
)


class Names:
    """Looks up every name, and notes those that are missing or refused."""

    def __init__(self, options: LoadOptions, need: "Need") -> None:
        self._options = options
        self._need = need
        self._is_lazy = options.is_lazy
        self.trust = None
        if options.safe:
            from gpupickle.unpickling.trust import Trust

            self.trust = Trust(options.trusted)
        self.resolved: dict[tuple[str, str], Any] = {}
        self.program: Any = None  # chooses between the file's code and the program's
        self.on_import: Callable[[Any], object] = id  # told of each class or function
        self.needed: set[tuple[str, str]] = set()  # those for which we have no replacement
        self.missing: dict[str, str] = {}  # each dotted name that was not to be had, and why
        self.cause: Exception | None = None  # the first import that failed
        self._lacked: set[str] = set()  # the packages that modules which are here import in vain
        self.callable: dict[int, tuple[str, Any]] = {}  # by id: what may be called, and its name

    @property
    def will_fail(self) -> bool:
        """Whether the load goes on only to list everything that is missing or refused."""
        if self.trust and self.trust.refused:
            return True
        return bool(self.missing) and self._options.missing == "error" and not self._is_lazy

    def find_class(self, module: str, qualname: str) -> Any:
        """Look up a name from the file, by way of an `Unpickler`'s own method if there is one."""
        found = (self._options.find_class or self.find)(module, qualname)
        return self.allow_call(found, f"{module}.{qualname}")

    def allow_call(self, function: Any, name: str = "") -> Any:
        """Let even a file that is not trusted call `function`."""
        self.callable.setdefault(id(function), (name, function))
        return function

    def find(self, module: str, qualname: str) -> Any:
        """What a name stands for: renamed, replaced, imported, or else a stub."""
        if (module, qualname) not in self.resolved:
            renamed = self._renamed(module, qualname)
            if type(renamed) is tuple:
                found = self.allow_call(self._resolve(*renamed), ".".join(renamed))
            else:
                found = self._admitted(renamed, module, qualname)
            self.resolved[module, qualname] = found
        return self.resolved[module, qualname]

    def original(self, module: str, qualname: str) -> Any:
        """The very thing that a name stands for, if this load may import it and it is there."""
        name = f"{module}.{qualname}"
        self.needed.add((module, qualname))
        if self.trust and (given := self.trust.given(module, qualname)) is not None:
            return given
        if self.trust and not self.trust.allows(module, qualname):
            if self._options.missing == "error" or is_present(module, qualname):
                self.trust.refused.setdefault(name, "")
        elif not self._is_lazy:
            try:
                found = self.program.find(module, qualname) if self.program else NotImplemented
                if found is NotImplemented:
                    found = self._need.importing(import_name, module, qualname)
                self.on_import(found)
                return self._need.importer(found) if name in _IMPORTERS else found
            except Exception as error:
                self._note_failure(module, name, error)
        found = _noted(NAME_RULES.named(name).fallback, module, qualname)
        return make_stub(module, qualname) if found is NotImplemented else found

    def substitute(self, module: str, qualname: str, *, alive: bool) -> Any:
        """What is to be used in place of code that was stored by value, or None.

        That is whatever the caller named, or with `alive`, this program's own of that name.
        """
        is_chosen = (
            f"{module}.{qualname}" in NAME_RULES.user
            or self._renamed(module, qualname) != (module, qualname)
            or (self.trust and self.trust.given(module, qualname) is not None)
            or (alive and callable(imported(module, qualname)))
        )
        return self.find(module, qualname) if is_chosen and not self._is_lazy else None

    def note_missing(self, name: str, reason: str = "") -> None:
        self.missing.setdefault(name, reason)

    def _note_failure(self, module: str, name: str, error: Exception) -> None:
        """Note a name that could not be imported, and why if its module is here but broken."""
        lacked = error.name if isinstance(error, ModuleNotFoundError) else None
        if isinstance(error, DeviceError) and lacked:  # an extension in CUDA C
            reason = str(error)
        elif lacked and not f"{module}.".startswith(f"{lacked}."):
            self._lacked.add(lacked.partition(".")[0])
            reason = f"its module is here, but imports {lacked}, which is not"
        elif lacked or (isinstance(error, AttributeError) and module in sys.modules):
            reason = ""
        else:
            reason = f"importing it raised {error!r}"
        self.note_missing(name, reason)
        self.cause = self.cause or error

    def stub_for(self, name: str) -> Any:
        """A stub for a dotted name that this load has looked up."""
        return make_stub(*next((key for key in self.resolved if ".".join(key) == name), ("", name)))

    def may_import(self, module: str, qualname: str) -> bool:
        """Whether this load is allowed a name, and so what a backend would put in its place."""
        return not self._is_lazy and (not self.trust or self.trust.allows(module, qualname))

    def can_import(self, package: str) -> bool:
        """Whether this load may use a library, and it is installed."""
        return not self._is_lazy and is_importable(package)

    def error(self) -> Exception:
        """The error of a load that `will_fail`."""
        if self.trust and self.trust.refused:
            return self.trust.error()
        lines = [f"  {name}  ({why})" if why else f"  {name}" for name, why in self.missing.items()]
        # A library that is here, and lacks a name, is of another version than the writer's.
        files = {top: file_of(top) for top in {name.partition(".")[0] for name in self.missing}}
        is_dated = any(file and installed_by(top, file) for top, file in files.items())
        return MissingCodeError(
            "it needs code that this program does not have:\n" + "\n".join(sorted(lines)) + "\n"
            + (_WITHOUT_CUPY if self._lacked & {"cupy", "cupyx"} else "")
            + f"Make that code importable, or say where it is now with "
            f'rename={{"{min(self.missing)}": ...}}, or pass missing="stub" to get '
            "stubs that still hold the arrays."
            + (f"\n{ENV_ADVICE}" if is_dated or "bytecode of" in "".join(lines) else "")
        )  # fmt: skip

    def _renamed(self, module: str, qualname: str) -> Any:
        """A name's (module, qualname) after `rename=`, or the object that it was mapped to."""
        name, rename = f"{module}.{qualname}", self._options.rename
        matches = [old for old in rename if name == old or name.startswith(f"{old}.")]
        if not matches:
            return module, qualname
        old = max(matches, key=len)
        new, rest = rename[old], name[len(old) :]
        if isinstance(new, type(sys)):
            new = new.__name__
        if not isinstance(new, str):
            for attribute in rest.split(".")[1:]:
                new = getattr(new, attribute)
            return new
        if len(old) <= len(module):
            return new + module[len(old) :], qualname
        new_module, _, new_name = new.rpartition(".")
        return new_module or module, new_name + rest

    def _resolve(self, module: str, qualname: str) -> Any:
        name = f"{module}.{qualname}"
        if name in NAME_RULES.user and not self._is_lazy:
            return self._admitted(NAME_RULES.user[name].use, module, qualname)
        if not self._options.uses_backends:
            return self.original(module, qualname)
        found, resolve = (
            NAME_RULES.named(name).use,
            BACKENDS.named(module.partition(".")[0]).resolve,
        )
        if found is NotImplemented and resolve:
            with self._need.standing_in(module):
                found = resolve(module, qualname)
        if found is NotImplemented:
            return self.original(module, qualname)
        return _noted(found, module, qualname)

    def _admitted(self, chosen: Any, module: str, qualname: str) -> Any:
        """Accept what the caller put in place of a name. Safe mode judges it by its own name."""
        name = name_of_code(chosen) or (module, qualname)
        if self.trust and not self.trust.allows(*name):
            self.trust.refused.setdefault(".".join(name), "")
            return make_stub(*name)
        return self.allow_call(chosen, ".".join(name))


def _noted(found: Any, module: str, qualname: str) -> Any:
    """Note which name a backend's code stands for, so that no file ever names the backend."""
    if str(getattr(found, "__module__", "")).startswith("gpupickle.backends."):
        REPLACED_NAMES.setdefault(found, Name(module, qualname))
    return found
