"""The table: the opcodes with which a plain unpickler builds an index's entries on the CPU.

The table is a pure function of the index, and readers compare the two, so its bytes are
as frozen as the rest of the format.
"""

import functools
import pickle as op
import struct
from collections.abc import Iterable

from gpupickle.format.index import Global, Index, View
from gpupickle.format.strides import NUMPY_DTYPES, Layout, is_numpy_dtype, itemsize

# The memo slots that are filled when the graph begins. The graph uses the first three.
ENTRY, TABLE, PICK, _PAYLOADS, _SCRATCH = range(5)
_FUNCTIONS = {
    "ndarray": ("numpy", "ndarray"),
    "frombuffer": ("numpy", "frombuffer"),
    "from_numpy": ("torch", "from_numpy"),
    "clone": ("torch", "clone"),
    "view": ("torch", "Tensor.view"),
    "new": ("torch", "Tensor.new"),
    "set_": ("torch", "Tensor.set_"),
}
SLOTS = 5 + len(_FUNCTIONS)
_CLONED_BELOW = 1 << 20  # a tensor over borrowed memory cannot be resized, as observers need
_BININT = struct.Struct("<ci").pack


def _get(slot: int) -> bytes:
    return op.BINGET + bytes([slot])


def _put(slot: int) -> bytes:
    return op.BINPUT + bytes([slot])


def _int(value: int) -> bytes:
    if -(1 << 31) <= value < 1 << 31:
        return _BININT(op.BININT, value)
    return op.LONG1 + b"\x08" + value.to_bytes(8, "little", signed=True)


def _ints(values: tuple[int, ...]) -> bytes:
    return op.MARK + b"".join(map(_int, values)) + op.TUPLE


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return op.BINUNICODE + struct.pack("<I", len(data)) + data


def _global(module: str, qualname: str) -> bytes:
    return _text(module) + _text(qualname) + op.STACK_GLOBAL


def _call(function: str, *arguments: bytes) -> bytes:
    slot = 5 + list(_FUNCTIONS).index(function)
    return _get(slot) + op.MARK + b"".join(arguments) + op.TUPLE + op.REDUCE


# Templates are split where a payload's number goes, and joined with it.
_NUMBER = b"<the payload's number>"
_PAYLOAD = _get(ENTRY) + _get(_PAYLOADS) + _NUMBER + op.TUPLE2 + op.REDUCE
_TENSOR = _call("from_numpy", _call("frombuffer", _PAYLOAD, _text("u1")))
_TO_TENSOR = {
    cloned: (_NUMBER + (_call("clone", _TENSOR) if cloned else _TENSOR) + op.SETITEM).split(_NUMBER)
    for cloned in (False, True)
}


@functools.lru_cache(maxsize=4096)
def _tensor(layout: Layout, offset: int) -> list[bytes]:
    size = itemsize(layout.dtype)
    typed = _call("view", _PAYLOAD, _global("torch", layout.dtype)) + _put(_SCRATCH)
    strides = tuple(stride // size for stride in layout.strides)
    geometry = _int(offset // size), _ints(layout.shape), _ints(strides)
    return _call("set_", _call("new", typed), _get(_SCRATCH), *geometry).split(_NUMBER)


@functools.lru_cache(maxsize=4096)
def _ndarray(layout: Layout, offset: int) -> list[bytes]:
    if is_numpy_dtype(layout.dtype):
        dtype = _text(NUMPY_DTYPES.get(layout.dtype, layout.dtype))
    else:
        dtype = _global("ml_dtypes", layout.dtype)
    arguments = _ints(layout.shape), dtype, _PAYLOAD, _int(offset), _ints(layout.strides)
    return _call("ndarray", *arguments).split(_NUMBER)


def encode(index: Index) -> bytes:
    """The opcodes that follow the payloads: they leave the stack empty and the slots filled."""
    payloads = index.payloads
    distinct = set(payloads)
    modules = {"torch" if payload.library == "torch" else "numpy" for payload in distinct}
    modules |= {"numpy"} if modules else set()
    kinds = {payload.device.partition(":")[0] for payload in distinct}

    parts = [op.LIST, _put(_PAYLOADS)]
    parts += [_global("_operator", "getitem"), _put(ENTRY), _put(PICK), _put(_SCRATCH), op.POP]
    for slot, (module, qualname) in enumerate(_FUNCTIONS.values(), 5):
        parts += [_global(module, qualname) if module in modules else op.NONE, _put(slot), op.POP]
    numbers = [_BININT(op.BININT, number) for number in range(len(payloads))]
    parts += [
        number.join(_TO_TENSOR[payload.nbytes < _CLONED_BELOW])
        for number, payload in zip(numbers, payloads, strict=True)
        if payload.library == "torch"
    ]
    parts += [op.POP, op.MARK]
    for entry in index.entries:
        if isinstance(entry, View):
            template = _tensor if payloads[entry.payload].library == "torch" else _ndarray
            parts.append(numbers[entry.payload].join(template(entry.layout, entry.offset)))
        elif isinstance(entry, Global):
            parts.append(_global(*entry))
        else:
            parts.append(_text("cpu" if entry.partition(":")[0] in kinds else entry))
    parts += [op.LIST, _put(TABLE), op.POP]
    return b"".join(parts)


def set_read_only(entries: Iterable[int]) -> bytes:
    """Opcodes with which a graph begins, to make these arrays refuse a write. They use no slot."""
    function = _global("numpy", "ndarray.setflags")
    arrays = (_get(ENTRY) + _get(TABLE) + _int(entry) + op.TUPLE2 + op.REDUCE for entry in entries)
    return b"".join(
        function + array + op.NEWFALSE + op.TUPLE2 + op.REDUCE + op.POP for array in arrays
    )
