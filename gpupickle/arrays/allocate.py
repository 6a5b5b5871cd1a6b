"""Host memory to be filled, in huge pages for as long as those are the faster kind.

They usually halve the time of a load. But a virtual machine may have handed its free huge pages
back to its host, and each then costs several times as much as the same memory in small ones.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import time
import weakref
from collections.abc import Callable

import numpy as np

from gpupickle.arrays.memory import address_of
from gpupickle.format.framing import ALIGNMENT
from gpupickle.format.strides import Array

# An array smaller than this gets its library's own memory. That can be resized, as torch's
# quantization observers need, and ours cannot.
SMALL = 64 << 10
_HUGE_PAGE = 2 << 20
_SLOW_SECONDS = 0.001  # for one huge page; a cheap one takes a tenth of that
_SLOW_IN_A_ROW = 3
_RETRY_SECONDS = 0.25
_POPULATE_WRITE = 23  # Linux's advice to map a range at once, and not by a fault for each page


def allocate(nbytes: int) -> Array:
    return allocate_each([nbytes])[0]


def allocate_each(sizes: list[int]) -> list[Array]:
    """Allocate arrays side by side, so that they share huge pages. Each is freed on its own."""
    *starts, total = 0, *itertools.accumulate(nbytes + -nbytes % ALIGNMENT for nbytes in sizes)
    if total >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region = _Region(-1, total + _HUGE_PAGE, mmap.MAP_PRIVATE)
            first = -address_of(np.frombuffer(region, np.uint8)) % _HUGE_PAGE
            if _PACE.is_slow():
                region.use_small_pages()
            else:
                region.madvise(mmap.MADV_HUGEPAGE, first, total - total % _HUGE_PAGE)
            return [region.lend(first + at, n) for at, n in zip(starts, sizes, strict=True)]
    return [_aligned(nbytes) for nbytes in sizes]


def part_to_fill(array: Array, start: int, nbytes: int) -> memoryview:
    """Get the pages for some bytes of an allocated array, just before they are overwritten."""
    part = array.data[start : start + nbytes]
    region = getattr(array.base, "obj", array.base)  # newer NumPy holds it by a memoryview
    if type(region) is _Region and nbytes:
        region.prepare(ctypes.addressof(ctypes.c_char.from_buffer(part)), nbytes)
    return part


def _aligned(nbytes: int) -> Array:
    whole = np.empty(nbytes + ALIGNMENT, np.uint8)
    return whole[-address_of(whole) % ALIGNMENT :][:nbytes]


class _Pace:
    """Whether huge pages have been slow of late. Some loads allocate each array on its own."""

    _in_a_row = 0
    _until = 0.0

    def note(self, seconds: float, *, is_new_page: bool) -> None:
        """Take the time of one first write. A quick one counts only if its page was new."""
        if seconds > _SLOW_SECONDS:
            self._in_a_row += 1
            if self._in_a_row >= _SLOW_IN_A_ROW:
                self._in_a_row, self._until = 0, time.monotonic() + _RETRY_SECONDS
        elif is_new_page:
            self._in_a_row = 0

    def is_slow(self) -> bool:
        return time.monotonic() < self._until


_PACE = _Pace()


class _Region(mmap.mmap):
    """The memory of some arrays that were allocated together."""

    _has_small_pages = False

    def lend(self, start: int, nbytes: int) -> Array:
        """Return a part, whose pages are freed when the last view of it dies."""
        array = np.frombuffer(self, np.uint8, nbytes, start)
        # Not at exit, when another handler may yet save the array.
        weakref.finalize(array, self._give_back, start, start + nbytes).atexit = False
        return array

    def prepare(self, address: int, nbytes: int) -> None:
        """Fault in at most a huge page's worth. These calls let other threads run meanwhile."""
        if self._has_small_pages:
            lead = address % mmap.PAGESIZE
            _madvise()(address - lead, nbytes + lead, _POPULATE_WRITE)  # an old kernel just refuses
            return
        began = time.thread_time()
        ctypes.memset(address + nbytes - 1, 0, 1)
        _PACE.note(time.thread_time() - began, is_new_page=nbytes == _HUGE_PAGE)
        if _PACE.is_slow():
            self.use_small_pages()

    def use_small_pages(self) -> None:
        self._has_small_pages = True
        self.madvise(mmap.MADV_NOHUGEPAGE)

    def _give_back(self, start: int, stop: int) -> None:
        """Free the pages that lie wholly between two offsets."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # as when the process has locked its memory
            self.madvise(mmap.MADV_DONTNEED, start, max(stop - start, 0))


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
