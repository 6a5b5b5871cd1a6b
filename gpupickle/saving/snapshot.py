"""Copy the payloads of a save to the host, into a buffer that the next save uses again."""

import contextlib
import threading

from gpupickle.arrays.host_buffer import HostBuffer
from gpupickle.arrays.memory import bytes_at
from gpupickle.arrays.payloads import Packing
from gpupickle.format.framing import Run, payload_starts, plan
from gpupickle.format.workers import Stage, map_runs
from gpupickle.threads import THREAD_NAME

KEPT_SECONDS = 60 * 60  # for which a buffer waits for the next save

_spares: list[tuple[HostBuffer, threading.Timer]] = []


class Snapshot:
    """The payloads as they are now. `fetch` reads them, and holds no live array."""

    def __init__(self, packing: Packing) -> None:
        runs, nbytes = plan((payload.nbytes for payload in packing.payloads), 0)
        self._buffer = _spare_or_new(nbytes)
        self._buffer.pin_for(packing.memories)
        base = self._buffer.address

        def copy(run: Run, _: Stage) -> list[None]:
            for payload, begin, size, at, _lead_in in run.pieces:
                packing.fetch(payload, begin, base + run.start + at, size)
            return []

        map_runs(copy, runs, threaded=not packing.ordered)
        self._starts = payload_starts(runs)

    def close(self) -> None:
        """Keep the buffer for the next save, and give it back if none comes in time."""
        timer = threading.Timer(KEPT_SECONDS, _spares.clear)
        timer.name, timer.daemon = THREAD_NAME, True
        _spares.append((self._buffer, timer))
        del self._buffer
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            timer.start()

    def fetch(self, payload: int, start: int, address: int, nbytes: int) -> None:
        # `memmove` would let go of the GIL, and wait for it behind training for every piece.
        start += self._starts[payload]
        bytes_at(address, nbytes).data[:] = self._buffer.bytes.data[start : start + nbytes]


def _spare_or_new(nbytes: int) -> HostBuffer:
    with contextlib.suppress(IndexError):
        buffer, timer = _spares.pop()
        timer.cancel()
        if buffer.bytes.nbytes >= nbytes:
            return buffer
        del buffer  # before the next is made
    return HostBuffer(nbytes + nbytes // 64 + 1)  # room for a history that grows
