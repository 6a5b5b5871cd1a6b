"""What stands in for a GPU's streams, events and properties, under torch's names and CuPy's."""

import os
import time
from typing import Any

# High enough for code that refuses old GPUs, and too low for most that picks special kernels.
CAPABILITY = (7, 0)
# Flips a seed for the pretended GPU, which from the host's seed would draw the host's numbers.
SEED_MASK = 0x5BD1E995


def memory_size() -> int:
    if not hasattr(os, "sysconf"):  # Windows
        return 16 << 30
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def ignore(*args: Any, **kwargs: Any) -> None:
    pass


class Handle:
    """Stands in for something that belongs to a GPU's driver, and so cannot be saved."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __deepcopy__(self, memo: Any) -> "Handle":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"this {type(self).__name__} only stands in for that of a GPU")


class _Finished(Handle):
    """Work on the CPU is done by the time that its call returns, so nothing is waited for."""

    done = True
    ptr = 0
    synchronize = ignore

    def query(self) -> bool:
        return True


class Event(_Finished):
    wait = ignore
    _seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        return 1000 * (end_event._seconds - self._seconds)


class Stream(_Finished):
    cuda_stream = stream_id = device_index = 0
    device = "cpu"
    wait_event = wait_stream = __exit__ = ignore

    def __enter__(self) -> "Stream":
        return self

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    use, record = __enter__, record_event
