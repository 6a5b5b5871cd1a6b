"""Host memory to be filled, in huge pages where there are any. They halve the time of a load."""

import contextlib
import mmap
import weakref

import numpy as np

from gpupickle.arrays.memory import address_of
from gpupickle.format.framing import ALIGNMENT
from gpupickle.format.strides import Array

# An array smaller than this gets its library's own memory. That can be resized, as torch's
# quantization observers need, and ours cannot.
SMALL = 64 << 10
_HUGE_PAGE = 2 << 20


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


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class _Region(mmap.mmap):
    """The memory of an arena."""

    _next: int  # where the next array begins

    @classmethod
    def of(cls, nbytes: int) -> "_Region":
        region = cls(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
        region._next = -address_of(np.frombuffer(region, np.uint8)) % _HUGE_PAGE
        region.madvise(mmap.MADV_HUGEPAGE, region._next, nbytes - nbytes % _HUGE_PAGE)
        return region

    def lend(self, nbytes: int) -> Array:
        """Return the next part, whose pages are freed when the last view of it dies."""
        start, self._next = self._next, self._next + _padded(nbytes)
        array = np.frombuffer(self, np.uint8, nbytes, start)
        # Not at exit, when another handler may yet save the array.
        weakref.finalize(array, self._give_back, start, start + nbytes).atexit = False
        return array

    def _give_back(self, start: int, stop: int) -> None:
        """Free the pages that lie wholly between two offsets."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # as when the process has locked its memory
            self.madvise(mmap.MADV_DONTNEED, start, max(stop - start, 0))
