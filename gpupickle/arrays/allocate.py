"""Host memory to be filled, in huge pages or in small ones, whichever are faster at the time.

Huge pages usually halve the time of a load. But a virtual machine may have handed its free ones
back to its host, and each then costs several times as much as the same memory in small pages.
There, choosing by the clock takes 40% off a first load. Repeated loads do not show it.
"""

import contextlib
import ctypes
import functools
import mmap
import time
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from gpupickle.arrays.memory import address_of
from gpupickle.format.framing import ALIGNMENT
from gpupickle.format.strides import Array

# An array smaller than this gets its library's own memory. That can be resized, as torch's
# quantization observers need, and ours cannot.
SMALL = 64 << 10
_HUGE_PAGE = 2 << 20
_CACHED = 1 << 20  # small pages are got this much at a time, which fits in a core's own cache
_SLOW_SECONDS = 0.001  # for one huge page; a cheap one takes a tenth of that
_SLOW_IN_A_ROW = 3 * _HUGE_PAGE  # bytes; a lone slow stretch says nothing of the next
_RETRY_SECONDS = 0.25
_POPULATE_WRITE = 23  # Linux's advice to map a range at once, and not by a fault for each page


def allocate(nbytes: int) -> Array:
    return Arena(nbytes).take(nbytes)


def allocate_each(sizes: list[int]) -> list[Array]:
    return list(map(Arena(sum(map(_padded, sizes))).take, sizes))


class Arena:
    """Room for arrays side by side, so that they share huge pages. Each is freed on its own."""

    def __init__(self, nbytes: int = 0) -> None:
        self.room = nbytes = _padded(nbytes)
        self._region: _Region | None = None
        if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._region = _Region.of(nbytes)

    def take(self, nbytes: int) -> Array:
        """Allocate the next array, for which there must be `room`."""
        self.room -= _padded(nbytes)
        if self._region is not None:
            return self._region.lend(nbytes)
        whole = np.empty(nbytes + ALIGNMENT, np.uint8)
        return whole[-address_of(whole) % ALIGNMENT :][:nbytes]


def parts_to_fill(array: Array, start: int, nbytes: int) -> Iterator[memoryview]:
    """Some bytes of an allocated array, in parts that each get their pages as they are asked for.

    The kernel has then just zeroed a part, so it is overwritten while it is still in the cache.
    """
    rest = array.data[start : start + nbytes]
    region = getattr(array.base, "obj", array.base)  # newer NumPy holds it by a memoryview
    while rest:
        part = region.prepare(rest) if type(region) is _Region else rest
        yield part
        rest = rest[len(part) :]


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class _Pace:
    """Which size of page is the faster one at present. Some loads use many regions."""

    _is_huge = True
    _other_seconds = 0.0  # what the other size took, when it was given up
    _slow_in_a_row = 0
    _until = 0.0

    def prefers_huge(self) -> bool:
        if time.monotonic() > self._until:  # what was measured is out of date
            self._is_huge, self._other_seconds = True, 0.0
        return self._is_huge

    def note(self, seconds: float, nbytes: int = _HUGE_PAGE) -> None:
        """Take the time for some new memory, in the size of page that is preferred."""
        seconds *= _HUGE_PAGE / nbytes
        is_slow = seconds > max(_SLOW_SECONDS, self._other_seconds)
        self._slow_in_a_row = self._slow_in_a_row + nbytes if is_slow else 0
        if self._slow_in_a_row >= _SLOW_IN_A_ROW:
            self._is_huge, self._other_seconds = not self._is_huge, seconds
            self._slow_in_a_row, self._until = 0, time.monotonic() + _RETRY_SECONDS


_PACE = _Pace()


class _Region(mmap.mmap):
    """The memory of an arena."""

    _next: int  # where the next array begins
    _whole_pages: tuple[int, int]  # the start and size of the part that huge pages would fill
    _is_huge: bool

    @classmethod
    def of(cls, nbytes: int) -> "_Region":
        region = cls(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
        region._next = -address_of(np.frombuffer(region, np.uint8)) % _HUGE_PAGE
        region._whole_pages = region._next, nbytes - nbytes % _HUGE_PAGE
        region._advise(_PACE.prefers_huge())
        return region

    def lend(self, nbytes: int) -> Array:
        """Return the next part, whose pages are freed when the last view of it dies."""
        start, self._next = self._next, self._next + _padded(nbytes)
        array = np.frombuffer(self, np.uint8, nbytes, start)
        # Not at exit, when another handler may yet save the array.
        weakref.finalize(array, self._give_back, start, start + nbytes).atexit = False
        return array

    def prepare(self, view: memoryview) -> memoryview:
        """Get the pages for the first part of a view, and return that part."""
        if (is_huge := _PACE.prefers_huge()) != self._is_huge:
            self._advise(is_huge)
        part = view[: _HUGE_PAGE if is_huge else _CACHED]
        address = ctypes.addressof(ctypes.c_char.from_buffer(part))
        if is_huge and -address % _HUGE_PAGE >= len(part):  # no new page begins here
            return part
        lead, began = address % mmap.PAGESIZE, time.thread_time()
        _madvise()(address - lead, len(part) + lead, _POPULATE_WRITE)  # an old kernel just refuses
        _PACE.note(time.thread_time() - began, _HUGE_PAGE if is_huge else len(part) + lead)
        return part

    def _advise(self, is_huge: bool) -> None:
        self._is_huge = is_huge
        self.madvise(mmap.MADV_HUGEPAGE if is_huge else mmap.MADV_NOHUGEPAGE, *self._whole_pages)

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
