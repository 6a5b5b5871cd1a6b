"""Change other libraries for the length of a scope, and for that scope's thread alone."""

import contextlib
import functools
import gc
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType, FunctionType
from typing import Any, ParamSpec, TypeVar

from gpupickle.imports import LOCK

Wrapper = Callable[..., Any]


_INHERITED = object()
# The packages whose frames stand between a patched function and the code that called it.
PLUMBING: set[str] = set()
# The `Redirection` of the `redirect()` scope that this thread is in, if any.
REDIRECTION: ContextVar[Any] = ContextVar("redirection", default=None)


def caller() -> str:
    """The name of the module that called the running function, whatever patches are between."""
    return next(map(module_of, callers(2)), "")


def callers(depth: int = 1) -> Iterator[FrameType]:
    """The frame of that call and those around it, for the function that is `depth` calls up."""
    return frames_from(sys._getframe(depth).f_back)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and those around it, but for those of patches."""
    while frame:
        package = module_of(frame).rpartition(".")[0]
        if frame.f_code.co_filename != _THIS_FILE and package not in PLUMBING:
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


_THIS_FILE = caller.__code__.co_filename  # by which a trampoline is known, under any globals


def own_attribute(owner: Any, name: str) -> Any:
    """What a module, a class or a function itself has under a name, or None."""
    return getattr(owner, name) if type(owner) is FunctionType else vars(owner).get(name)


class Wrapped:
    """Is in the place of a function or a method, and is saved by any pickler as that very thing."""

    __slots__ = ("__wrapped__",)
    __wrapped__: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def original_of(value: Any) -> Any:
    """What a `Wrapped` is in the place of. Anything else is returned as it is."""
    return value.__wrapped__ if issubclass(type(value), Wrapped) else value


def unwind(steps: list[Callable[[], object]]) -> None:
    """Do and drop each step, the last first. One that Ctrl-C cuts short stays, to be done again."""
    while steps:
        steps[-1]()
        steps.pop()


class Scope:
    """One stay of a thread among the patches of some patchers, with some variables set.

    Wherever Ctrl-C stops `open` or `close`, another `close` undoes the rest.
    """

    def __init__(
        self, patchers: Sequence["Patcher"], values: Mapping[ContextVar[Any], Any] = {}
    ) -> None:
        self._patchers = patchers
        self._values = {**values, **{patcher.inside: True for patcher in patchers}}
        self._outer: dict[ContextVar[Any], Any] = {}

    def open(self) -> None:
        self._outer = {variable: variable.get() for variable in self._values}
        for variable, value in self._values.items():
            variable.set(value)
        for patcher in self._patchers:
            patcher.hold(self)

    def close(self) -> None:
        for variable, value in self._outer.items():
            variable.set(value)
        self._outer = {}
        for patcher in reversed(self._patchers):
            patcher.release(self)


# The scopes that `with` statements have opened here, the innermost last, each after its manager.
_OPEN: ContextVar[tuple[tuple["Scoped", Scope], ...]] = ContextVar("scopes", default=())


class _Exit:
    """An `__exit__` that does its work even if Ctrl-C comes just before it, or within it.

    A `with` statement looks it up before it enters, and lets go of it however it ends. That is
    the one `finally` that we have in the caller's code.
    """

    def __get__(self, manager: "Scoped | None", cls: type["Scoped"]) -> Callable[..., None]:
        if manager is None:
            return cls.leave
        leave = functools.partial(manager.leave)  # which no frame of a kept traceback will hold
        weakref.finalize(leave, manager.leave, but_for=_OPEN.get()).atexit = False
        return leave


class Scoped(contextlib.ContextDecorator):
    """A context manager that opens a new scope each time that it is entered, on any thread."""

    def __init__(self, new_scope: Callable[[], Scope]) -> None:
        self._new_scope = new_scope

    def __enter__(self) -> None:
        scope = self._new_scope()
        _OPEN.set((*_OPEN.get(), (self, scope)))
        try:
            scope.open()
        except BaseException:
            self.leave()
            raise

    def leave(self, *error: object, but_for: tuple[object, ...] = ()) -> None:
        """Close the innermost scope that this has opened."""
        for entry in reversed(_OPEN.get()):
            if entry[0] is self and entry not in but_for:
                entry[1].close()
                _OPEN.set(tuple(other for other in _OPEN.get() if other is not entry))
                return

    __exit__ = _Exit()


class Patcher:
    """A set of patches. They stand while anything holds them, and act only within a scope.

    Where two patchers wrap one function, the wrapper of the higher `rank` is called first. With
    `everywhere`, they need no scope.
    """

    def __init__(
        self, install: Callable[[Any], None], rank: int = 0, *, everywhere: bool = False
    ) -> None:
        self.undo: list[Callable[[], object]] = []  # each of which may be done twice
        self.rank = rank
        self.inside = ContextVar("inside", default=everywhere)
        self._install = install
        self._holders: set[object] = set()
        self._is_installed = False

    def hold(self, holder: object) -> None:
        """Have the patches stand until `holder` releases them."""
        with LOCK:
            self._holders.add(holder)
            if not self._is_installed:
                unwind(self.undo)  # what Ctrl-C may have left
                self._is_installed = True  # already, since installing may open another scope
                try:
                    self._install(self)
                except BaseException:
                    self._is_installed = False
                    raise

    def release(self, holder: object) -> None:
        with LOCK:
            self._holders.discard(holder)
            if not self._holders:
                self._is_installed = False
                unwind(self.undo)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Inside a scope, call `wrapper(original, ...)` in place of a function or a method."""
        self._add(_Site, owner, name, wrapper)

    def wrap_everywhere(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Like `wrap`, but also for code that has already imported the function by name.

        That needs a function with no free variables, so it may be one beneath some decorators.
        """
        function = getattr(owner, name)
        function = getattr(function, "__func__", function)
        while type(function) is FunctionType and function.__closure__:
            function = vars(function).get("__wrapped__")
        if type(function) is not FunctionType:
            return self.wrap(owner, name, wrapper)
        if "__signature__" not in vars(function):  # by which callers choose what to pass
            vars(function)["__signature__"] = inspect.signature(function)
        self._add(_CodeSite, function, "__code__", wrapper)

    def patch_for(self, owner: Any, name: str, wrapper: Wrapper) -> tuple[Any, str, Any]:
        """What to set to have a function wrapped, or calls of a class that cannot be changed."""
        kind = _ClassSite if isinstance(getattr(owner, name), type) else _Site
        return owner, name, _site(kind, owner, name).patch_for(self, wrapper)

    def replace(self, replacements: list[tuple[Any, str, Any]]) -> None:
        """Set each (owner, name, value). Every thread sees those, so they must suit them all."""
        originals = [own_attribute(owner, name) for owner, name, _ in replacements]

        def restore() -> None:
            for (owner, name, value), original in zip(replacements, originals, strict=True):
                if own_attribute(owner, name) is value:
                    setattr(owner, name, original)

        self.undo.append(restore)
        for owner, name, value in replacements:
            setattr(owner, name, value)

    def _add(self, kind: type["_Site"], owner: Any, name: str, wrapper: Wrapper) -> None:
        site = _site(kind, owner, name)
        self.undo.append(functools.partial(site.remove, self))
        site.add(self, wrapper)


def _site(kind: type["_Site"], owner: Any, name: str) -> "_Site":
    site = _SITES.get((owner, name))
    if site is None or getattr(owner, name) is not site.expected:  # someone else replaced it
        site = _SITES[owner, name] = kind(owner, name)
    return site


def wrap_for_good(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Like `Patcher.wrap`, but on every thread and until the process ends."""
    Patcher(lambda patcher: patcher.wrap(owner, name, wrapper), everywhere=True).hold(owner)


class _Site:
    """One patched attribute. Patchers share it, so that their scopes may end in any order."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._own = vars(owner).get(name, _INHERITED)
        self._found = getattr(owner, name)
        self._wrappers: list[tuple[Patcher, Wrapper]] = []
        self._patch = self._make_patch()
        self.expected = self._found  # what the attribute is, as far as we have changed it

    def add(self, patcher: Patcher, wrapper: Wrapper) -> None:
        # The list is replaced, not changed, since another thread may be going through it.
        if self._wrappers:
            self._wrappers = sorted([*self._wrappers, (patcher, wrapper)], key=lambda w: w[0].rank)
        else:
            self._wrappers, self.expected = [(patcher, wrapper)], self._patch
            self._apply()

    def patch_for(self, patcher: Patcher, wrapper: Wrapper) -> Any:
        """The patch with this one wrapper, for a caller that puts it in and takes it out itself."""
        self._wrappers = [(patcher, wrapper)]
        return self._patch

    def remove(self, patcher: Patcher) -> None:
        """Take away a patcher's wrappers, if it has any left."""
        self._wrappers = [each for each in self._wrappers if each[0] is not patcher]
        if not self._wrappers:
            self.expected = self._found
            if getattr(self._owner, self._name) is self._patch:
                self._restore()

    def _apply(self) -> None:
        setattr(self._owner, self._name, self._patch)

    def _restore(self) -> None:
        if self._own is _INHERITED:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)

    def _make_patch(self) -> Any:
        return functools.wraps(self._found)(self._dispatcher(self._found))

    def _dispatcher(self, original: Wrapper) -> Wrapper:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            call = original
            for patcher, wrapper in self._wrappers:
                if patcher.inside.get():
                    call = functools.partial(wrapper, call)
            return call(*args, **kwargs)

        return dispatch


class _CodeSite(_Site):
    """The code of a function, which thus stays the same object under all of its names."""

    def _make_patch(self) -> Any:
        function = self._owner
        original = FunctionType(self._found, function.__globals__, None, function.__defaults__)
        original.__kwdefaults__ = self._defaults = function.__kwdefaults__
        self._patched_defaults = {**(self._defaults or {}), "_dispatch": self._dispatcher(original)}
        return _trampoline.__code__.replace(co_name=function.__name__)

    def _apply(self) -> None:
        self._owner.__kwdefaults__ = self._patched_defaults
        self._owner.__code__ = self._patch

    def _restore(self) -> None:
        self._owner.__code__ = self._found
        self._owner.__kwdefaults__ = self._defaults


def _trampoline(*args: Any, _dispatch: Wrapper, **kwargs: Any) -> Any:
    """This runs with another module's globals, so what it calls comes as a default argument."""
    return _dispatch(*args, **kwargs)


class _ClassSite(_Site):
    """A class, replaced by one that makes and recognizes instances of the original."""

    def _make_patch(self) -> Any:
        cls, dispatch = self._found, self._dispatcher(self._found)

        def construct(kind: type, *args: Any, **kwargs: Any) -> Any:
            if kind is self._patch:
                return dispatch(*args, **kwargs)
            return type.__call__(kind, *args, **kwargs)  # a subclass, defined inside a scope

        def is_subclass(kind: type, other: type) -> bool:
            return (cls if kind is self._patch else kind) in other.__mro__

        methods = {
            "__call__": construct,
            "__instancecheck__": lambda kind, obj: is_subclass(kind, type(obj)),
            "__subclasscheck__": is_subclass,
        }
        metaclass = type("Patched", (type(cls),), methods)
        return metaclass(cls.__name__, (cls,), {"__module__": self._owner.__name__})


_SITES: dict[tuple[Any, str], _Site] = {}


# Pause garbage collection while many lasting objects are made.

P = ParamSpec("P")
T = TypeVar("T")


def gc_paused(function: Callable[P, T]) -> Callable[P, T]:
    """Pause garbage collection in a function. Its scans free nothing, and take a third of a save.

    Whichever pause switched it off switches it on again. So there is no count for threads to
    share, or for Ctrl-C to leave wrong. Nor is there an `__exit__` for Ctrl-C to skip.
    """

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused
