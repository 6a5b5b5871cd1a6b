"""What stands in for CuPy's pools, pointers and pinned memory. All of it is the host's."""

import contextlib
import ctypes
import operator
from typing import Any

import numpy as np

from gpupickle.redirecting.host import Handle, ignore


class UnownedMemory(Handle):
    device_id = 0

    def __init__(self, ptr: int, size: int, owner: Any, device_id: int = -1) -> None:
        self.ptr, self.size, self.owner = ptr, size, owner


class Memory(UnownedMemory):
    def __init__(self, size: int) -> None:
        block = np.empty(size, np.uint8)
        super().__init__(block.ctypes.data, size, block)


class MemoryPointer(Handle):
    device_id = 0

    def __init__(self, mem: UnownedMemory, offset: int) -> None:
        self.mem, self.ptr = mem, mem.ptr + offset

    def __int__(self) -> int:
        return self.ptr

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def buffer(self) -> tuple[Any, int]:
        """All of its memory, which that keeps alive, and its own place there."""
        block: Any = (ctypes.c_byte * self.mem.size).from_address(self.mem.ptr)
        block.owner = self.mem
        return block, self.ptr - self.mem.ptr


def pointer_to(array: Any) -> MemoryPointer:
    """Its memory is all that lies between the array's lowest element and its highest."""
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    below = -sum(min(each, 0) for each in reaches)
    size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
    return MemoryPointer(UnownedMemory(array.ctypes.data - below, size, array), below)


def alloc(size: int) -> MemoryPointer:
    return MemoryPointer(Memory(size), 0)


class MemoryPool(Handle):
    """A pool that holds nothing, since NumPy allocates for itself."""

    malloc: Any = staticmethod(alloc)
    free_all_blocks = set_limit = ignore

    def used_bytes(self) -> int:
        return 0

    total_bytes = free_bytes = n_free_blocks = get_limit = used_bytes


class PinnedMemory(bytearray):
    """Ordinary memory, which is also the pointer to itself."""

    def __init__(self, size: int, flags: int = 0) -> None:
        super().__init__(operator.index(size))

    @property
    def ptr(self) -> int:
        return np.frombuffer(self, np.uint8).ctypes.data

    @property
    def mem(self) -> "PinnedMemory":
        return self

    def size(self) -> int:
        return len(self)


class PinnedMemoryPool(MemoryPool):
    malloc = PinnedMemory


class OutOfMemoryError(MemoryError):
    """Never raised, but named by code that catches it."""


MEMORY = {
    **dict.fromkeys(["MemoryPool", "MemoryAsyncPool"], MemoryPool),
    **dict.fromkeys(["alloc", "malloc_managed", "malloc_async"], alloc),
    **{cls.__name__: cls for cls in (Memory, UnownedMemory, MemoryPointer)},
    "set_allocator": ignore,
    "using_allocator": lambda allocator=None: contextlib.nullcontext(),
    "get_allocator": lambda: alloc,
    "OutOfMemoryError": OutOfMemoryError,
}
PINNED = {
    **dict.fromkeys(["alloc_pinned_memory", "PinnedMemory"], PinnedMemory),
    "PinnedMemoryPointer": lambda mem, offset: memoryview(mem)[offset:],
    "PinnedMemoryPool": PinnedMemoryPool,
    "set_pinned_memory_allocator": ignore,
}
