"""Host memory to be filled. Huge pages, where there are any, halve the time that takes."""

import contextlib
import itertools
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
    return allocate_each([nbytes])[0]


def allocate_each(sizes: list[int]) -> list[Array]:
    """Allocate arrays side by side, so that they share huge pages. Each is freed on its own."""
    *starts, total = 0, *itertools.accumulate(nbytes + -nbytes % ALIGNMENT for nbytes in sizes)
    if total >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region = mmap.mmap(-1, total + _HUGE_PAGE, mmap.MAP_PRIVATE)
            first = -address_of(np.frombuffer(region, np.uint8)) % _HUGE_PAGE
            region.madvise(mmap.MADV_HUGEPAGE, first, total - total % _HUGE_PAGE)
            return [_lend(region, first + at, n) for at, n in zip(starts, sizes, strict=True)]
    return [_aligned(nbytes) for nbytes in sizes]


def _aligned(nbytes: int) -> Array:
    whole = np.empty(nbytes + ALIGNMENT, np.uint8)
    return whole[-address_of(whole) % ALIGNMENT :][:nbytes]


def _lend(region: mmap.mmap, start: int, nbytes: int) -> Array:
    """Return a part of a region, whose pages are freed when the last view of it dies."""
    array = np.frombuffer(region, np.uint8, nbytes, start)
    # Not at exit, when another handler may yet save the array.
    weakref.finalize(array, _give_back, region, start, start + nbytes).atexit = False
    return array


def _give_back(region: mmap.mmap, start: int, stop: int) -> None:
    """Free the pages that lie wholly between two offsets."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    with contextlib.suppress(OSError):  # as when the process has locked its memory
        region.madvise(mmap.MADV_DONTNEED, start, max(stop - start, 0))
