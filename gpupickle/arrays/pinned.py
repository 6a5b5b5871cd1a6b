"""Host memory that is kept for copies from devices, and pinned for those that gain by it."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterable

import numpy as np

from gpupickle.arrays.memory import Memory, address_of
from gpupickle.format.strides import Array
from gpupickle.format.workers import Workers

PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU, and for every library
_WIPE_ON_FORK = 18  # Linux's advice to give a forked child empty pages

_pinned: dict[int, int] = {}  # the size at each address


class HostBuffer:
    """Bytes on the host. A library's own pinned pool would round them up, and keep them.

    A forked child, such as a data loader's worker, gets none of them. The kernel cannot share
    pinned pages, and would copy them all for each child.
    """

    def __init__(self, nbytes: int) -> None:
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # Linux
            for advice in mmap.MADV_HUGEPAGE, _WIPE_ON_FORK:
                with contextlib.suppress(OSError):  # a kernel that lacks it
                    pages.madvise(advice)
        self.bytes = np.frombuffer(pages, np.uint8)
        self.address = address_of(self.bytes)
        self._has_asked = False

    def pin_for(self, memories: Iterable[Memory]) -> None:
        """Pin the buffer for the rest of its life, if one of the memories is a GPU's.

        If the driver refuses, copies go by way of a stage. CUDA then keeps the error for the next
        kernel of the thread that asked, and torch has no call to clear it. So another thread asks.
        """
        memory = next((memory for memory in memories if memory.can_pin), None)
        if memory is not None and not self._has_asked:
            with contextlib.suppress(RuntimeError), Workers() as workers:
                workers.submit(self._pin, memory).result()

    def _pin(self, memory: Memory) -> None:
        self._has_asked = True
        unpin = memory.pin(self.address, self.bytes.nbytes)
        _pinned[self.address] = self.bytes.nbytes
        weakref.finalize(self, _unpin, os.getpid(), self.bytes, unpin).atexit = False


def _unpin(process: int, array: Array, unpin: Callable[[], None]) -> None:
    del _pinned[address_of(array)]
    if process == os.getpid():  # a forked child cannot use CUDA
        unpin()


def is_pinned(address: int) -> bool:
    """Whether an address is in a pinned buffer, which a GPU can copy to with no stage between."""
    return any(0 <= address - start < nbytes for start, nbytes in _pinned.copy().items())
