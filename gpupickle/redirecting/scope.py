"""The scope that a thread is in: where it sends each device, and whether it pretends."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from gpupickle.arrays.library import Library
from gpupickle.patching import REDIRECTION, Scope, Scoped, caller
from gpupickle.redirecting.patcher import PATCHER, Swap, is_in_scope
from gpupickle.unpickling.options import AUTO
from gpupickle.unpickling.placement import SCOPE_DEVICE, Placement

F = TypeVar("F", bound=Callable[..., Any])

_PRETEND_GPU = ContextVar("pretend_gpu", default=False)


class Redirection:
    """Where requests for devices go, in one scope or in every call of one model."""

    def __init__(self, device: Any = AUTO, *, is_asked_for: bool = True) -> None:
        self.is_asked_for = is_asked_for  # and not the choice of a load
        self._device = SCOPE_DEVICE.get() if device is AUTO else device
        self.placement = Placement(self._device)
        self.covers_threads = False  # whether the work that it gives to other threads enters it too
        self.plan: tuple[object, list[Swap]] = None, []  # see `RedirectPatcher`

    def scope(self, pretend_gpu: bool | None = None) -> Scope:
        """By default it pretends if the present scope does."""
        pretend_gpu = _PRETEND_GPU.get() if pretend_gpu is None else pretend_gpu
        values = {REDIRECTION: self, _PRETEND_GPU: pretend_gpu, SCOPE_DEVICE: self._device}
        return Scope([PATCHER], values)

    def serve_model(self) -> None:
        """Cover threads from now on, and leave the patches in between calls."""
        self.covers_threads = True
        PATCHER.models.add(self)

    def scoped(self) -> Scoped:
        """What enters this redirection, on any thread, and pretends if the present scope does."""
        return Scoped(functools.partial(self.scope, _PRETEND_GPU.get()))

    def resume(self) -> contextlib.AbstractContextManager[None]:
        """What one call of a model runs in."""
        return contextlib.nullcontext() if self.is_current() else self.scoped()

    def is_current(self) -> bool:
        # A thread may have been handed a copy of the context of one that is in a scope.
        return REDIRECTION.get() is self and is_in_scope()


def constant_to_compiler(function: F) -> F:
    """Have `torch.compile` call a function, and not trace it.

    This is torch's `assume_constant_result`, which takes seconds to import.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_redirecting() -> bool:
    return REDIRECTION.get() is not None


def target_of(device: str, library: Library) -> str:
    """Where a request for one of a library's accelerators goes, spelled alike if it stays."""
    redirection: Redirection | None = REDIRECTION.get()
    return _decide(device, library, redirection.placement.rules) if redirection else device


@constant_to_compiler
def _decide(device: str, library: Library, rules: str) -> str:
    """This may look for devices, which cannot be traced. Other `rules` make it compile anew."""
    redirection: Redirection = REDIRECTION.get()
    return redirection.placement.of_value(device, library)


def pretends(*, except_to: tuple[str, ...] = ()) -> bool:
    """Whether the code that is asking is to be told that there is a GPU."""
    return _PRETEND_GPU.get() and caller().partition(".")[0] not in ("gpupickle", *except_to)
