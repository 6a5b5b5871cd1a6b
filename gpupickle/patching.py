"""Change other libraries for the length of a block, and for that block's thread alone."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

Wrapper = Callable[..., Any]

LOCK = threading.RLock()  # held while patches come and go
_INHERITED = object()

if hasattr(os, "register_at_fork"):  # or a child could find it held by a thread that it lacks
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def own_attribute(owner: Any, name: str) -> Any:
    """What a module, a class or a function itself has under a name, or None."""
    return getattr(owner, name) if type(owner) is FunctionType else vars(owner).get(name)


class Patcher:
    """A set of patches. They stand while any thread is in a block, and act only within one.

    Where two patchers wrap one function, the wrapper of the higher `rank` is called first.
    """

    def __init__(self, install: Callable[[Any], None], rank: int = 0) -> None:
        self.undo = contextlib.ExitStack()
        self.rank = rank
        self._install = install
        self._inside = contextvars.ContextVar("inside", default=False)
        self._blocks = 0
        self._sites: list[_Site] = []  # apart from `undo`, which is slow for a block at each call

    def steps(self) -> Iterator[None]:
        """Install the patches if this is the first block, and undo them after the last.

        These are the two steps of `block`, for a caller whose `__exit__` Ctrl-C might skip.
        """
        inside = self._inside.set(True)
        try:
            with LOCK:
                self._blocks += 1
                if self._blocks == 1:
                    self._install(self)
            yield
        finally:
            self._inside.reset(inside)  # first, so that a patch which Ctrl-C leaves does nothing
            with LOCK:
                self._blocks -= 1
                if not self._blocks:
                    self.undo.close()
                    for site in reversed(self._sites):
                        site.remove(self)
                    self._sites.clear()  # last, so that the next block ends what Ctrl-C cut short

    block = contextlib.contextmanager(steps)

    def is_active(self) -> bool:
        """Whether this thread is in a block."""
        return self._inside.get()

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Inside a block, call `wrapper(original, ...)` in place of a function or a method."""
        self._add(_Site, owner, name, wrapper)

    def wrap_everywhere(self, module: Any, name: str, wrapper: Wrapper) -> None:
        """Like `wrap`, but also for code that has already imported the function by name."""
        function = getattr(module, name)
        if type(function) is FunctionType and not function.__closure__:
            self._add(_CodeSite, function, "__code__", wrapper)
        else:
            self.wrap(module, name, wrapper)

    def wrap_class(self, module: Any, name: str, wrapper: Wrapper) -> None:
        """Like `wrap`, for calls of a compiled class, whose own methods cannot be changed."""
        self._add(_ClassSite, module, name, wrapper)

    def replace(self, replacements: list[tuple[Any, str, Any]]) -> None:
        """Set each (owner, name, value). Every thread sees those, so they must suit them all."""
        originals = [own_attribute(owner, name) for owner, name, _ in replacements]

        def restore() -> None:
            for (owner, name, value), original in zip(replacements, originals, strict=True):
                if own_attribute(owner, name) is value:
                    setattr(owner, name, original)

        self.undo.callback(restore)
        for owner, name, value in replacements:
            setattr(owner, name, value)

    def _add(self, kind: type["_Site"], owner: Any, name: str, wrapper: Wrapper) -> None:
        site = _SITES.get((owner, name))
        if site is None or getattr(owner, name) is not site.expected:  # someone else replaced it
            site = _SITES[owner, name] = kind(owner, name)
        self._sites.append(site)
        site.add(self, wrapper)


class _Site:
    """One patched attribute. Patchers share it, so that their blocks may end in any order."""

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
                if patcher.is_active():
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
            return type.__call__(kind, *args, **kwargs)  # a subclass, defined inside a block

        def is_instance(kind: type, obj: Any) -> bool:
            return (cls if kind is self._patch else kind) in type(obj).__mro__

        methods = {"__call__": construct, "__instancecheck__": is_instance}
        metaclass = type("Patched", (type(cls),), methods)
        return metaclass(cls.__name__, (cls,), {"__module__": self._owner.__name__})


_SITES: dict[tuple[Any, str], _Site] = {}
