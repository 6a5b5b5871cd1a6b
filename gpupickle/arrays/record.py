"""`Record`: the one neutral form through which every array passes."""

from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.allocate import allocate
from gpupickle.arrays.memory import HOST, Memory, Packed, address_of
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, Layout, extent, view

READ_ONLY = object()  # a record's `array`, if that is still in a file, and is read-only there
ONLY_JOINS = object()  # the `array` of a record that only keeps others in one payload
_WRITEABLE = 0x400  # asking NumPy for this flag by name warns, for what `broadcast_arrays` gives


class Record(NamedTuple):
    """An array of any library on any device."""

    layout: Layout
    library: str
    device: str
    memory: Memory
    start: int  # of its first element, within the memory
    array: Any  # the live array, or None for one that is still in a file
    owner: Any = None  # what keeps the memory alive, if that does not

    @classmethod
    def of(cls, host: Array, library: str, device: str, array: Any) -> "Record":
        """The record of an array whose values are those of a NumPy array."""
        return cls(Layout.of(host), library, device, HOST, address_of(host), array, host)

    @property
    def is_read_only(self) -> bool:
        """Whether it is of a NumPy array that refuses a write."""
        if isinstance(self.array, np.ndarray):
            return not self.array.flags.num & _WRITEABLE
        return self.array is READ_ONLY

    def to_numpy(self) -> Array:
        """A copy of the values on the host."""
        memory, layout = self.memory, self.layout
        low, high, has_gaps, _ = extent(layout)
        start = self.start + low
        memory.synchronize()
        if has_gaps:
            memory = packed = Packed(memory, self.start, layout)
            layout, start = packed.layout, 0
            low, high, _, _ = extent(layout)
        host = allocate(high - low)
        for done in range(0, host.nbytes, PIECE):
            memory.read(start + done, address_of(host) + done, min(PIECE, host.nbytes - done))
        return view(host, layout, -low)
