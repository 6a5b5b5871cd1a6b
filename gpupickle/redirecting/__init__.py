"""`redirect()`: code that asks for a GPU that is not here gets a device that is."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gpupickle.errors import OptionError
from gpupickle.redirecting.block import Redirection
from gpupickle.redirecting.calls import redirected
from gpupickle.unpickling.placement import AUTO

F = TypeVar("F", bound=Callable[..., Any])


class redirect:
    """Within this block, and on this thread, code that asks for an absent GPU gets what is here.

    That covers torch, CuPy and Lightning. What has no form but on a GPU, such as a CUDA kernel,
    raises `DeviceError`. As a decorator it covers each call, and each step of a generator.

    :param device: as for `load`. By default, that of the enclosing block.
    :param pretend_gpu: make ``torch.cuda.is_available()`` and its like say yes, for code that
        refuses to start without a GPU.
    """

    def __init__(self, device: Any = AUTO, *, pretend_gpu: bool = False) -> None:
        if callable(device):
            raise OptionError("to decorate a function, write @redirect() with the parentheses")
        Redirection(device)  # to refuse a bad one now
        self._device, self._pretend_gpu = device, pretend_gpu
        # By thread. If a fork dropped these, as it does thread-locals, they would end in the child.
        self._open: dict[int, list[contextlib.AbstractContextManager[None]]] = {}

    def __enter__(self) -> None:
        block = self._block()
        block.__enter__()
        self._open.setdefault(threading.get_ident(), []).append(block)

    def __exit__(self, *error: Any) -> None:
        self._open[threading.get_ident()].pop().__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        return cast(F, redirected(function, self._block))

    def _block(self) -> contextlib.AbstractContextManager[None]:
        return Redirection(self._device).block(self._pretend_gpu)
