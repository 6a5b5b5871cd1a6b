"""Read cudasim's counters for this process. Importable in any command started by `run`."""

import ctypes

_SCALARS = [
    "total_now",
    "total_peak",
    "pinned_now",
    "pinned_peak",
    "h2h",
    "h2d",
    "d2h",
    "d2d",
    "launches",
    "uploads",
]


class Counters(ctypes.Structure):
    """Bytes, except for `launches` and `uploads`.

    device_now[i], device_peak[i]   held through cudaMalloc on visible device i
    total_now, total_peak           the same over all devices
    pinned_now, pinned_peak         pinned host memory, allocated or registered
    h2h, h2d, d2h, d2d              copies issued, by direction
    launches                        kernel launches attempted (all are refused)
    uploads                         the number of copies from the host to a device
    """

    _fields_ = [("device_now", ctypes.c_int64 * 16), ("device_peak", ctypes.c_int64 * 16)]
    _fields_ += [(name, ctypes.c_int64) for name in _SCALARS]

    def __repr__(self):
        return f"Counters({', '.join(f'{name}={getattr(self, name)}' for name in _SCALARS)})"


def _live():
    try:
        return Counters.in_dll(ctypes.CDLL(None), "cudasim_counters")
    except ValueError:
        raise RuntimeError("not running under cudasim: start the command with `run`") from None


def active():
    """Whether this process runs under cudasim."""
    return hasattr(ctypes.CDLL(None), "cudasim_counters")


def read():
    """Return a snapshot."""
    return Counters.from_buffer_copy(_live())


def reset():
    """Zero the copy and launch counts, lower each peak to its present value, return a snapshot."""
    c = _live()
    c.device_peak, c.total_peak, c.pinned_peak = c.device_now, c.total_now, c.pinned_now
    c.h2h = c.h2d = c.d2h = c.d2d = c.launches = c.uploads = 0
    return read()
