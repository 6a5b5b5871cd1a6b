"""One load in progress: it resolves names and places arrays as its policy says."""

import contextlib
import contextvars
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpupickle.arrays.devices import normalize
from gpupickle.arrays.library import NUMPY, Holding, Library
from gpupickle.arrays.memory import address_of
from gpupickle.errors import GPUPickleError, LoadError, MissingCodeError
from gpupickle.format.strides import Array, Layout, check_bounds
from gpupickle.imports import import_name, imported, is_importable, is_present
from gpupickle.objects.recipes import Bound, pick
from gpupickle.objects.stand_ins import construct, is_stand_in, stand_in
from gpupickle.registry import BINDINGS, FALLBACKS, LIBRARIES, REPLACEMENTS, RESOLVERS
from gpupickle.unpickling.options import Policy
from gpupickle.unpickling.placement import Placement
from gpupickle.unpickling.trust import Trust, name_of_code

if TYPE_CHECKING:
    from gpupickle.files.source import Source
    from gpupickle.unpickling.loop import Machine

_ACTIVE: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("load", default=None)
_NOTHING = object()
_BOUND = stand_in("gpupickle", "Bound")


def active_session() -> "Session | None":
    return _ACTIVE.get()


def running_or_new() -> "contextlib.AbstractContextManager[Session]":
    """The load that is running or, under any other unpickler, a load of its own."""
    running = _ACTIVE.get()
    return contextlib.nullcontext(running) if running else Session()


def current_session() -> "Session":
    """The load that is running, for the functions that backends put in place of a file's."""
    session = _ACTIVE.get()
    if session is None:
        raise LoadError("this function works only while gpupickle is loading a file")
    return session


class Block(NamedTuple):
    """Bytes that have been placed. Its views share them."""

    library: Library
    handle: Any
    device: str
    nbytes: int

    def view(self, layout: Layout, offset: int = 0) -> Any:
        check_bounds(layout, offset, self.nbytes)
        return self.library.view(self.handle, layout, offset, self.device)


@dataclass
class Findings:
    """What the containers have learnt about a file."""

    containers: list[str] = field(default_factory=list)  # outermost first
    writer: dict[str, str] = field(default_factory=dict)
    checksums: list[str] = field(default_factory=list)  # the kinds that cover its arrays
    objects: int = 1
    code: list[str] = field(default_factory=list)  # what it stores as bytecode
    damaged: list[Array] = field(default_factory=list)  # bytes that failed one

    def add(self, kind: str, name: str, instead_of: str = "") -> None:
        names = [each for each in getattr(self, kind) if each != instead_of]
        setattr(self, kind, names if name in names else [*names, name])


class Session:
    """Used as a context manager, whose end runs what was put off and reports what was missing."""

    def __init__(self, policy: Policy | None = None) -> None:
        self.policy = policy = policy or Policy()
        self.placement = Placement("auto" if policy.inert else policy.device)
        self.runs_code = not (policy.inert or policy.safe)  # whether stored bytecode may run
        self.lacking: dict[str, str] = {}  # each name that was not to be had, and why
        self.names: dict[tuple[str, str], Any] = {}  # what each pickled name resolved to
        self.needed: set[tuple[str, str]] = set()  # those for which we have no replacement
        self.vouched: dict[int, tuple[str, Any]] = {}  # by id: what may be called, and its name
        self.trust = Trust(policy.trusted) if policy.safe else None
        self.machine: Machine = None  # type: ignore[assignment]  # the innermost that is running
        self.turns: Iterator[None] = itertools.repeat(None)  # each opcode takes one
        self.findings = Findings()
        self.notes: dict[str, Any] = {}  # for backends and containers, each under its own key
        self._locations: dict[tuple[str, str], tuple[Library, str]] = {}
        self._later: list[Callable[[], object]] = []
        self._depth = 0

    def __enter__(self) -> "Session":
        self._token = _ACTIVE.set(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            for action in () if error or self.doomed else self._later:  # which may put off more
                self._attempt(action)
            if self.doomed and (error is None or isinstance(error, Exception)):
                raise self._complaint() from None
            if error is None:
                self.placement.conclude()
        finally:
            _ACTIVE.reset(self._token)
            self._later.clear()
            self.vouched.clear()
            self.notes.clear()

    @staticmethod
    def _attempt(action: Callable[[], object]) -> None:
        try:
            action()
        except (GPUPickleError, MemoryError):
            raise
        except Exception as error:
            raise LoadError(f"it was read, but making it work here failed: {error!r}") from error

    def meter(self, file: "Source") -> None:
        """Bound the work that a file can ask for, unless it may run any code in any case."""
        if not self.runs_code:
            self.turns = self.policy.limits.turns(lambda: file.size or file.position)

    def later(self, action: Callable[[], object]) -> None:
        """Do something once the whole object is built, when every neighbour has its state."""
        self._later.append(action)

    def found(self, kind: str, name: str, instead_of: str = "") -> None:
        """Add to the findings, unless it is only about a blob within a pickle."""
        if self.machine is None:
            self.findings.add(kind, name, instead_of)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Count one more container or pickle within another."""
        self._depth += 1
        try:
            if self._depth > self.policy.limits.nesting:
                raise LoadError(
                    f"it nests files more than {self.policy.limits.nesting} deep; "
                    "if that is expected, pass limits={'nesting': ...}"
                )
            yield
        finally:
            self._depth -= 1

    # Names

    @property
    def doomed(self) -> bool:
        """Whether the load will fail, and goes on only to list everything that is missing."""
        if self.trust and self.trust.refused:
            return True
        return bool(self.lacking) and self.policy.missing == "error" and not self.policy.inert

    def find_class(self, module: str, qualname: str) -> Any:
        """`find`, or the method of an `Unpickler` that overrides it."""
        found = (self.policy.find_class or self.find)(module, qualname)
        return self.vouch(found, f"{module}.{qualname}")

    def vouch(self, function: Any, name: str = "") -> Any:
        """Let even a file that is not trusted call `function`."""
        self.vouched.setdefault(id(function), (name, function))
        return function

    def find(self, module: str, qualname: str) -> Any:
        """What a pickled name stands for; a stand-in if it is not to be had."""
        if (module, qualname) not in self.names:
            renamed = self.renamed(module, qualname)
            if type(renamed) is tuple:
                found = self.vouch(self._resolve(*renamed), ".".join(renamed))
            else:
                found = self._admitted(renamed, module, qualname)
            self.names[module, qualname] = found
        return self.names[module, qualname]

    def renamed(self, module: str, qualname: str) -> Any:
        """A name's (module, qualname) after `rename=`, or the object that it was mapped to."""
        name, rename = f"{module}.{qualname}", self.policy.rename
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

    def substitute(self, module: str, qualname: str, *, alive: bool) -> Any:
        """What is to be used in place of code that was stored by value, or None.

        That is whatever the caller named, or with `alive`, this program's own of that name.
        """
        if self.policy.inert:
            return None
        named = f"{module}.{qualname}" in REPLACEMENTS.user
        if named or self.renamed(module, qualname) != (module, qualname):
            return self.find(module, qualname)
        if self.trust and (module, qualname) in self.trust.objects:
            return self.find(module, qualname)
        alive = alive and callable(imported(module, qualname))
        return self.find(module, qualname) if alive else None

    def lack_code(self, module: str, qualname: str, reason: str) -> None:
        """Note that a name, or the code stored under it, is not to be had."""
        self.lacking.setdefault(f"{module}.{qualname}", reason)

    def stand_in_for(self, name: str) -> Any:
        """A stand-in for a dotted name that this load has looked up."""
        module, qualname = next((key for key in self.names if ".".join(key) == name), ("", name))
        return stand_in(module, qualname)

    def has(self, package: str) -> bool:
        """Whether this load may use a library, and can."""
        return not self.policy.inert and is_importable(package)

    def _resolve(self, module: str, qualname: str) -> Any:
        name = f"{module}.{qualname}"
        if name in REPLACEMENTS.user and not self.policy.inert:
            return self._admitted(REPLACEMENTS.user[name], module, qualname)
        resolver = RESOLVERS.named(module.partition(".")[0])
        found = REPLACEMENTS.builtin.get(name, NotImplemented)
        if found is NotImplemented and resolver:
            found = resolver(module, qualname)
        return self.original(module, qualname) if found is NotImplemented else found

    def original(self, module: str, qualname: str) -> Any:
        """The very thing that a name stands for, if the policy allows it and it is there."""
        self.needed.add((module, qualname))
        if self.trust and (module, qualname) in self.trust.objects:
            return self.trust.objects[module, qualname]
        if self.trust and not self.trust.allows(module, qualname):
            if self.policy.missing == "error" or is_present(module, qualname):
                self.trust.refused.setdefault(f"{module}.{qualname}", "")
        elif not self.policy.inert:
            try:
                return import_name(module, qualname)
            except (ImportError, AttributeError) as error:
                absent = isinstance(error, ModuleNotFoundError | AttributeError)
                self.lack_code(module, qualname, "" if absent else repr(error))
            except Exception as error:
                self.lack_code(module, qualname, f"importing it raised {error!r}")
        found = FALLBACKS.builtin.get(f"{module}.{qualname}", _NOTHING)
        return stand_in(module, qualname) if found is _NOTHING else found

    def _admitted(self, chosen: Any, module: str, qualname: str) -> Any:
        """What the caller put in place of a name. A safe load judges it by its own name."""
        name = name_of_code(chosen) or (module, qualname)
        if self.trust and not self.trust.allows(*name):
            self.trust.refused.setdefault(".".join(name), "")
            return stand_in(*name)
        return self.vouch(chosen, ".".join(name))

    def _complaint(self) -> Exception:
        if self.trust and self.trust.refused:
            return self.trust.complaint()
        lines = [f"  {name}  ({why})" if why else f"  {name}" for name, why in self.lacking.items()]
        return MissingCodeError(
            "it needs code that this program does not have:\n" + "\n".join(sorted(lines)) + "\n"
            f"Make that code importable, or say where it is now with "
            f'rename={{"{min(self.lacking)}": ...}}, or pass missing="stub" to get '
            "inert stand-ins that still hold the arrays."
        )

    # Arrays

    def locate(self, name: str, device: str) -> tuple[Library, str]:
        """The library and the device for an array that library `name` had on `device`."""
        if (name, device) not in self._locations:
            self._locations[name, device] = self._locate(name, normalize(device))
        return self._locations[name, device]

    def _locate(self, name: str, device: str) -> tuple[Library, str]:
        if name == "numpy":
            self.placement.saw_numpy = True
            return NUMPY, "cpu"
        if self.policy.inert:
            return Holding(name), device
        library = self._library(name)
        target = self.placement.of_array(device, library)
        return (NUMPY, "cpu") if library.numpy_on_cpu and target == "cpu" else (library, target)

    def _library(self, name: str) -> Library:
        if "." in name and name not in LIBRARIES.user and self.runs_code:
            is_importable(name.rpartition(".")[0])  # which may be what registers the type
        library = LIBRARIES.named(name) or NUMPY
        if library.numpy_on_cpu or is_importable(library.package):
            return library
        if library.required:
            self.lacking.setdefault(library.package, "")
        return NUMPY

    def block(self, host: Array, library: str, device: str) -> Block:
        """Place some bytes, a one-dimensional uint8 array, which the block may keep."""
        found, target = self.locate(library, device)
        if not found.streams_to(target):
            handle = found.adopt(host if host.flags.writeable else host.copy())
        else:
            handle = found.empty(host.nbytes, target)
            found.synchronize(target)
            found.write(handle, 0, address_of(host), host.nbytes)
        return Block(found, handle, target, host.nbytes)

    def array(self, host: Any, library: str, device: str = "cuda:0") -> Any:
        """Place the values of a NumPy array. Most libraries' own pickles forget the device."""
        if not isinstance(host, np.ndarray) or host.dtype.hasobject:
            raise LoadError(f"expected an array of numbers, not {type(host).__name__}")
        order: Any = "F" if host.flags.fnc else "C"
        host = np.asarray(host, host.dtype.newbyteorder("="), order)
        data = host.reshape(-1, order=order).view(np.uint8)
        return self.block(data, library, device).view(Layout.of(host))

    def bind(self, bound: Bound) -> Any:
        """The value that a `Bound` has in this load. An inert one keeps a stand-in for it."""
        if self.policy.inert:
            return construct(pick, (tuple(bound), 0), None, "call", like=_BOUND)
        on_host, kind, device, extra = bound
        binding = BINDINGS.named(kind)
        return on_host if not binding or is_stand_in(on_host) else binding(on_host, device, extra)

    def follow(self, device: str, library: str) -> str:
        """Where a value that names one of a library's devices is to point."""
        return self.placement.of_value(device, self._library(library))

    def release(self) -> None:
        for library, _ in self._locations.values():
            library.release()
