"""The device-free state of a `PortableNet`. It is a stored format: see docs/format.rst.

Only those parts of a net that a plain pickler would get wrong are pickled here, into a graph
like that of a `dump` file. The rest is handed to the outer pickler as it is, and so keeps its
identity with whatever is pickled beside the net.
"""

from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gpupickle.arrays.allocate import allocate
from gpupickle.arrays.devices import is_host
from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.record import Record
from gpupickle.errors import DamagedFileError, LoadError
from gpupickle.format.index import Index, View
from gpupickle.format.strides import Array, numpy_dtype, view
from gpupickle.imports import imported
from gpupickle.loading.native import run_graph
from gpupickle.objects.find_arrays import ArrayFinder
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.walk import holders, parts
from gpupickle.saving import index_of
from gpupickle.saving.pickler import Hooks, pickle_graph
from gpupickle.saving.reducer import Reducer, edited
from gpupickle.unpickling.session import running_or_new

VERSION = 1
KEY = "portable_net"

_NET = -1  # the persistent id of the net itself; those of other outside objects count from 0
_RECIPES = (DeviceValue, Call, DeviceText, Name, Record)  # which only our pickler can write
_DEEPEST = 100  # a part that lies deeper than this might overflow the outer pickler's stack


def pack(net: Any, state: Any) -> dict[str, Any]:
    """Make `state`, which is `net`'s, safe to hand to any pickler."""
    reducer = Reducer()
    given = state
    _, _, state = edited(net, (type(net), (), state), reducer.rule(type(net)))

    def parts_within(obj: Any) -> Iterable[tuple[str, Any]]:
        return () if obj is net else parts(obj, reducer.peek)

    def is_sought(obj: Any, depth: int) -> bool:
        return obj is not net and _needs_us(obj, depth, reducer)

    seen, ours = holders(state, parts_within, is_sought)
    if state is not given:  # the containers that were copied to be edited hold recipes
        ours |= holders(state, _plain_parts, lambda obj, _: type(obj) in _RECIPES)[1]
    outside: list[Any] = []
    numbers = {id(net): _NET}

    def persistent_id(obj: Any) -> int | None:
        plain = id(obj) in seen and id(obj) not in ours and type(obj) not in _RECIPES
        if plain and id(obj) not in numbers:
            numbers[id(obj)] = len(outside)
            outside.append(obj)
        return numbers.get(id(obj))

    graph = pickle_graph(state, Hooks(persistent_id=persistent_id), root=net)
    index, _ = index_of(graph)
    known = {}
    if index.payloads:
        known = {id(f.array): name for name, f in reversed(ArrayFinder(net).arrays.items())}
    params: dict[str, Array] = {}
    names: list[str | None] = []  # for each array among the entries
    for record in (entry for entry in graph.entries if type(entry) is Record):
        if record.array is None:
            names.append(None)
            continue
        name = known.pop(id(record.array), f"<unnamed {len(names)}>")
        params[name] = record.to_numpy()
        names.append(name)
    rest = {"index": index.encode(), "graph": graph.opcodes, "names": names, "outside": outside}
    probe = np.zeros(1, np.uint8)  # comes back read-only if the net's own arrays do
    return {"version": VERSION, "params": params, KEY: {**rest, "probe": probe}}


def _plain_parts(obj: Any) -> Iterable[tuple[str, Any]]:
    return parts(obj, id) if type(obj) in (dict, list, tuple) else ()


def unpack(net: Any, packed: dict[str, Any]) -> Any:
    """The state that `pack` was given, with its arrays placed."""
    if packed["version"] != VERSION:
        raise LoadError(
            f"the PortableNet state has version {packed['version']!r}, "
            f"but this gpupickle reads only version {VERSION}: upgrade gpupickle"
        )
    rest = packed[KEY]
    index = Index.decode(rest["index"])
    with running_or_new() as session, session.nested():
        members: dict[int, list[tuple[View, str]]] = defaultdict(list)
        views = (entry for entry in index.entries if isinstance(entry, View))
        for entry, name in zip(views, rest["names"], strict=True):
            if name is not None:
                members[entry.payload].append((entry, name))
        blocks = [
            session.placer.block(
                _assemble(nbytes, members[number], packed["params"]), library, device
            )
            for number, (nbytes, library, device) in enumerate(index.payloads)
        ]
        state = run_graph(
            rest["graph"],
            index,
            session,
            lambda entry: blocks[entry.payload].view(entry.layout, entry.offset),
            lambda number: net if number == _NET else rest["outside"][number],
        )
        session.check_change(net, state)
        return state


def _assemble(nbytes: int, members: list[tuple[View, str]], params: dict[str, Any]) -> Array:
    """Copy a payload's views into new memory. joblib's and Ray's own arrays are read-only."""
    host = allocate(nbytes)
    if len(members) != 1:
        host[:] = 0
    for (_, offset, layout), name in members:
        values = params.get(name)
        if not isinstance(values, np.ndarray | LazyArray) or values.shape != layout.shape:
            raise DamagedFileError(f"params[{name!r}] is not an array of shape {layout.shape}")
        np.copyto(view(host, layout, offset), np.asarray(values, numpy_dtype(layout.dtype)))
    return host


def _needs_us(obj: Any, depth: int, reducer: Reducer) -> bool:
    """Whether a plain pickler would fail on this very object, or tie it to a device."""
    cls = type(obj)
    if depth > _DEEPEST:
        return True
    if cls is Record:
        return obj.library not in ("numpy", "torch") or obj.device != "cpu"
    if cls is DeviceValue:
        return not (obj.kind.startswith("torch.") and is_host(obj.device))
    if cls is DeviceText:
        return not is_host(obj)
    if cls is FunctionType or issubclass(cls, type):
        return imported(obj.__module__, obj.__qualname__) is not obj
    return cls is ModuleType or reducer.rule(cls).is_users


def make_writable(net: Any, packed: dict[str, Any]) -> None:
    """Copy the NumPy arrays that the outer unpickler left read-only, if it is one that does."""
    if packed[KEY]["probe"].flags.writeable:
        return
    copies: dict[int, Array] = {}
    for found in ArrayFinder(net).arrays.values():
        if (
            isinstance(found.array, np.ndarray)
            and not found.array.flags.writeable
            and found.replace
        ):
            if id(found.array) not in copies:
                copies[id(found.array)] = np.array(found.array)
            found.replace(copies[id(found.array)])
