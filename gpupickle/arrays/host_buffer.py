"""Host memory that is kept for copies from devices, and pinned for those that gain by it."""

import os
import weakref
from collections.abc import Callable, Iterable

from gpupickle.arrays.allocate import allocate
from gpupickle.arrays.memory import Memory, address_of
from gpupickle.errors import SaveError
from gpupickle.format.strides import Array

PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU, and for every library

_pinned: dict[int, int] = {}  # the size at each address


class HostBuffer:
    """Bytes on the host. A library's own pinned pool would round them up, and keep them."""

    def __init__(self, nbytes: int) -> None:
        self.bytes = allocate(nbytes)
        self.address = address_of(self.bytes)

    def pin_for(self, memories: Iterable[Memory]) -> None:
        """Pin the buffer for the rest of its life, if one of the memories is a GPU's."""
        for memory in memories:
            if self.address in _pinned:
                return
            try:
                unpin = memory.pin(self.address, self.bytes.nbytes)
            except RuntimeError as error:
                raise SaveError(
                    f"{self.bytes.nbytes:,} bytes of host memory could not be pinned ({error}); "
                    "dump needs only a few megabytes"
                ) from error
            if unpin:
                _pinned[self.address] = self.bytes.nbytes
                weakref.finalize(self, _unpin, os.getpid(), self.bytes, unpin).atexit = False


def _unpin(process: int, array: Array, unpin: Callable[[], None]) -> None:
    del _pinned[address_of(array)]
    if process == os.getpid():  # a forked child cannot use CUDA
        unpin()


def is_pinned(address: int) -> bool:
    """Whether an address is in a pinned buffer, which a GPU can copy to with no stage between."""
    return any(0 <= address - start < nbytes for start, nbytes in _pinned.copy().items())
