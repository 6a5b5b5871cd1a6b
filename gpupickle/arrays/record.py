"""`Record`: the one neutral form through which every array passes."""

from typing import Any, NamedTuple

from gpupickle.arrays.allocate import allocate
from gpupickle.arrays.memory import HOST, Memory, Packed, address_of
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array, Layout, extent, view


class Record(NamedTuple):
    """An array of any library on any device."""

    layout: Layout
    library: str
    device: str
    memory: Memory
    start: int  # of its first element, within the memory
    array: Any  # the live array; None if the record only keeps others in one payload
    owner: Any = None  # what keeps the memory alive, if that does not

    @classmethod
    def of(cls, host: Array, library: str, device: str, array: Any) -> "Record":
        """The record of an array whose values are those of a NumPy array."""
        return cls(Layout.of(host), library, device, HOST, address_of(host), array, host)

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
