"""The neutral forms into which backends turn live objects, and which the pickler spells."""

from typing import Any, NamedTuple

from gpupickle.allocation import allocate
from gpupickle.format.arrays import Array, Layout, extent, view
from gpupickle.format.layout import PIECE
from gpupickle.memory import HOST, Memory, Packed, address_of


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


class Bound(NamedTuple):
    """A value that depends on where arrays are placed.

    A plain unpickler gets `on_host`. Ours passes the other three fields to the function that
    is registered in `BINDINGS` under `kind`. They must be plain data, and `kind` must begin
    with the name of its library, as "torch.device" does.
    """

    on_host: Any
    kind: str
    device: str
    extra: Any = None

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)


def pick() -> None:
    """Holds the memo slot of the function with which a reader picks the value of a `Bound`."""


class Name:
    """A class or function that is written by name, without being imported."""

    def __init__(self, module: str, qualname: str) -> None:
        self.module = module
        self.qualname = qualname

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)


class Call:
    """A call that is made on loading."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.reduced = function, args

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)


GETITEM = Name("_operator", "getitem")
IGNORE = Name("_operator", "is_")  # a state setter for a state that has done its work by then


def first(value: Any, *others: Any) -> Call:
    """Loads as `value`, after the `others` have been loaded too."""
    return GETITEM((value, *others), 0)


class DeviceText:
    """A string in a device attribute. It follows the arrays if its kind of device held one."""

    def __init__(self, text: str) -> None:
        self.text = text
