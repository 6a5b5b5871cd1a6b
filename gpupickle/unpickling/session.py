"""One load in progress."""

import contextlib
import contextvars
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from gpupickle.errors import GPUPickleError, LoadError
from gpupickle.files.limits import Budget
from gpupickle.files.source import Source
from gpupickle.imports import is_importable, ours
from gpupickle.patching import Patcher, Scope
from gpupickle.unpickling.names import Names
from gpupickle.unpickling.need import Need
from gpupickle.unpickling.options import LoadOptions
from gpupickle.unpickling.placement import ArrayPlacer, Placement
from gpupickle.versions import Versions

if TYPE_CHECKING:
    from gpupickle.unpickling.follow import DeviceFollower

T = TypeVar("T")

_ACTIVE: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("load", default=None)

# Makes ``torch.load`` give what `load` gives. torch must be importable.
TORCH_LOAD = Patcher(lambda patcher: ours("backends.torch.patches.patch_load")(patcher))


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


@contextlib.contextmanager
def as_failure_to_adapt() -> Iterator[None]:
    """Turn an error in the steps that follow unpickling into a `LoadError`."""
    try:
        yield
    except (GPUPickleError, MemoryError):
        raise
    except Exception as error:
        raise LoadError(f"it was read, but making it work here failed: {error!r}") from error


class Doubt(NamedTuple):
    """A reason why a model may not give its old answers. The file's example settles it."""

    cause: str  # such as "it was saved with shapes 1.0, and 2.0 is here"
    remedy: str  # whole sentences, for the error if the answers are others
    warns: bool = True  # whether there is to be a warning if no example can be replayed


class Findings:
    """What the readers have learnt about a file."""

    def __init__(self) -> None:
        self.containers: list[str] = []  # outermost first
        self.versions = Versions()
        self.examples: list[tuple[Any, bytes]] = []  # each after its object
        self.checksums: list[str] = []  # the kinds that cover its arrays
        self.code: list[str] = []  # the classes and functions in its graph
        self.annexes: list[Any] = []  # of a load that imports nothing
        self.changed: list[str] = []  # the program's code that differs, and runs
        self.overruled: list[str] = []  # and that for which the file's runs
        self.doubts: list[Doubt] = []

    def example_of(self, obj: Any) -> bytes | None:
        return next((example for owner, example in self.examples if owner is obj), None)

    def add(self, kind: str, name: str, instead_of: str = "") -> None:
        names = [each for each in getattr(self, kind) if each != instead_of]
        setattr(self, kind, names if name in names else [*names, name])


class _Loop(Protocol):
    source: Source

    def call(self, function: Any, args: tuple[Any, ...]) -> Any: ...
    def build(self, obj: Any, state: Any) -> Any: ...
    def set_state(self, obj: Any, state: Any) -> None: ...
    def check_change(self, obj: Any, state: Any = None) -> None: ...


class Session:
    """The life of one load. Its end runs what was put off, and reports what was missing."""

    def __init__(self, options: LoadOptions | None = None) -> None:
        self.is_bare = options is None  # it serves one part of another unpickler's object
        self.options = options = options or LoadOptions()
        placement = Placement("auto" if options.is_lazy else options.device, options.saved_on)
        self.need = Need(options, placement)
        self.names = Names(options, self.need)
        self.placer = ArrayPlacer(options, self.names, placement)
        self._follower: DeviceFollower | None = None
        self.findings = Findings()
        self.memo: Any = None  # the `SharedMemo` of the file's plain pickles, once there are any
        self.budget = Budget(options.limits, is_trusted=self.runs_code)
        self._loops: list[_Loop] = []  # those that are running, outermost first
        self._locals: dict[type, Any] = {}
        self._later: deque[Callable[[], object]] = deque()
        self._last: list[Callable[[], object]] | None = None  # None unless it is running
        self._depth = 0
        self._exits = contextlib.ExitStack()
        self._torch_patch: Scope | None = None

    @classmethod
    def lazy(cls, **options: Any) -> "Session":
        """A load that imports nothing: objects are stubs, and arrays are left in the file."""
        return cls(LoadOptions.of(is_lazy=True, **options))

    def __enter__(self) -> "Session":
        self._outer, self._last = _ACTIVE.get(), []
        self.names.on_import = self.watch_for_torch
        self.watch_for_torch()  # which may take a while, and so be interrupted
        _ACTIVE.set(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if error is None and not self.names.will_fail:
                self.catch_up()
            if self.names.will_fail and (error is None or isinstance(error, Exception)):
                raise self.names.error() from self.names.cause
            if error is None:
                self.placer.placement.conclude()
                for action in self._last or ():
                    action()
        finally:
            self.close()

    def close(self) -> None:
        """Let go of all that the load holds. This may be done twice."""
        if _ACTIVE.get() is self:
            _ACTIVE.set(self._outer)
            if self._outer:
                self._outer.need.learn_from(self.need)
        self.need.close()
        self.names.on_import, self.memo = id, None
        self.names.program = self._last = None
        for held in self._later, self._locals, self.names.callable:
            held.clear()
        if self._torch_patch:
            self._torch_patch.close()
        self._torch_patch = None
        self._exits.close()

    def watch_for_torch(self, code: Any = None) -> None:
        """Take over the file's own calls of ``torch.load``, once there can be any.

        That is when torch has been imported, or when a class's `__setstate__` would import it.
        """
        self.need.notice(code)
        if not self._torch_patch and self.runs_code:
            setstate = getattr(code, "__setstate__", None) if isinstance(code, type) else code
            names = setstate.__code__.co_names if type(setstate) is FunctionType else ()
            if sys.modules.get("torch") or ("torch" in names and is_importable("torch")):
                self._torch_patch = Scope([TORCH_LOAD])
                self._torch_patch.open()

    def catch_up(self) -> None:
        """Do what has been put off so far."""
        with as_failure_to_adapt():
            while self._later:
                self._later.popleft()()

    @property
    def follower(self) -> "DeviceFollower":
        """It is made when it is first asked for, which for most files of ours is never."""
        if self._follower is None:
            self._follower = ours("unpickling.follow.DeviceFollower")(self.placer, self.is_lazy)
        return self._follower

    def settle_devices(self, root: Any) -> Any:
        """Rewrite the device fields that had to wait for the whole object, and return it."""
        return self._follower.finish(root) if self._follower else root

    @property
    def runs_code(self) -> bool:
        return self.options.runs_code

    @property
    def is_lazy(self) -> bool:
        return self.options.is_lazy

    @property
    def is_nested(self) -> bool:
        """Whether a pickle is running, so that what is read now is a blob within it."""
        return bool(self._loops)

    def local(self, cls: type[T]) -> T:
        """This load's one instance of a class, in which a backend or a reader keeps its notes.

        If it is a context manager, its block ends with the load.
        """
        if cls not in self._locals:
            self._locals[cls] = made = cls()
            if isinstance(made, contextlib.AbstractContextManager):
                self._exits.enter_context(made)
        found: T = self._locals[cls]
        return found

    def later(self, action: Callable[[], object]) -> None:
        """Do something once the whole object is built, when every neighbour has its state."""
        self._later.append(action)

    def at_end(self, action: Callable[[], object]) -> None:
        """Do something once the load has succeeded, or at once under another unpickler."""
        if self._last is None:
            action()
        else:
            self._last.append(action)

    def found(self, kind: str, name: str, instead_of: str = "") -> None:
        """Add to the findings, unless it is only about a blob within a pickle."""
        if not self.is_nested:
            self.findings.add(kind, name, instead_of)

    def limit_by(self, file: Source) -> None:
        """Set the budget by the size of the outermost file."""
        self.budget = Budget(
            self.options.limits, lambda: file.size or file.position, is_trusted=self.runs_code
        )

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Count one more container or pickle within another."""
        self._depth += 1
        try:
            if self._depth > self.options.limits.nesting:
                raise LoadError(
                    f"it nests files more than {self.options.limits.nesting} deep; "
                    "if that is expected, pass limits={'nesting': ...}"
                )
            yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def running(self, loop: _Loop) -> Iterator[None]:
        """Note the opcode loop that is running a pickle."""
        self._loops.append(loop)
        try:
            with self.nested():
                yield
        finally:
            self._loops.pop()

    # A backend does these as the running pickle would, and so under the same checks.

    @property
    def source(self) -> Source:
        return self._loops[-1].source

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        return self._loops[-1].call(function, args)

    def build(self, obj: Any, state: Any) -> Any:
        return self._loops[-1].build(obj, state)

    def set_state(self, obj: Any, state: Any) -> None:
        self._loops[-1].set_state(obj, state)

    def check_change(self, obj: Any, state: Any) -> None:
        if self._loops:
            self._loops[-1].check_change(obj, state)
