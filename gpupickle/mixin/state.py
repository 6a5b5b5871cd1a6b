"""The device-free state of a `PortableNet`. It is a stored format: see docs/format.rst."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np

from gpupickle.arrays.allocate import allocate
from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.record import ONLY_JOINS, Record
from gpupickle.errors import DamagedFileError, LoadError
from gpupickle.format.index import Index, View
from gpupickle.format.strides import Array, numpy_dtype, view
from gpupickle.imports import dotted_name, frozen, imported
from gpupickle.loading.native import run_graph
from gpupickle.mixin.split import Split
from gpupickle.objects.arrays import ArrayFinder
from gpupickle.objects.attributes import ATOMS, vars_of
from gpupickle.objects.settings import loaded_parts
from gpupickle.objects.stubs import ARGS, Missing
from gpupickle.objects.walk import Holders, live_parts, replace_within
from gpupickle.registry import Part, ReplaceWith
from gpupickle.saving.builder import Graph, Hooks
from gpupickle.saving.pickler import pickle_graph
from gpupickle.saving.reducer import Reducer, edited
from gpupickle.saving.writing import index_of
from gpupickle.unpickling.adapt import run_after_load
from gpupickle.unpickling.session import Session, running_or_new
from gpupickle.unpickling.upgrades import Upgrader

VERSION = 1
SHARING_VERSION = 2  # of a state that may refer to those of other nets in the same pickle
JOINING_VERSION = 3  # of one that also shares objects with the rest of that pickle
KEY = "portable_net"

# The persistent id of the net itself. Those of other outside objects count up from it, and those
# of the objects in earlier graphs count down.
_NET = -1
_SESSION = "session"  # a note on a loaded state, and no part of the format


def pack(net: Any, state: Any) -> dict[str, Any]:
    """Make `state`, which is `net`'s, safe to hand to any pickler. It stands alone."""
    _, _, state = edited(net, (type(net), (), state), Reducer().rule(type(net)))
    return pack_graph(net, state, Split(net, state), names_arrays=True)[0]


def pack_graph(
    net: Any,
    value: Any,
    split: Split,
    number_of: Callable[[Any], int | None] = lambda _: None,
    *,
    names_arrays: bool = False,
    is_lenient: bool = False,
) -> tuple[dict[str, Any], list[tuple[Record, Array]]]:
    """Pickle our share of `value`. `number_of` knows the objects of earlier graphs.

    Returns the state, and each array in it with the values that it was given.
    """
    outside: list[Any] = []
    numbers = {} if net is None else {id(net): _NET}

    def persistent_id(obj: Any) -> int | None:
        if type(obj) in ATOMS:
            return None
        if split.is_outside(obj) and id(obj) not in numbers:
            numbers[id(obj)] = len(outside)
            outside.append(obj)
        if id(obj) in numbers:
            return numbers[id(obj)]
        earlier = number_of(obj)
        return None if earlier is None else _NET - 1 - earlier

    graph = pickle_graph(value, Hooks(persistent_id=persistent_id, is_lenient=is_lenient), root=net)
    index, _ = index_of(graph)
    records = [entry for entry in graph.entries if type(entry) is Record]
    known = {}
    if records and names_arrays:
        known = {id(f.array): name for name, f in reversed(ArrayFinder(net).arrays.items())}
    params: dict[str, Array] = {}
    names: list[str | None] = []  # for each array among the entries
    for record in records:
        if record.array is ONLY_JOINS:
            names.append(None)
            continue
        name = known.pop(id(record.array), f"<unnamed {len(names)}>")
        params[name] = record.to_numpy()
        names.append(name)
    arrays = [(record, params[name]) for record, name in zip(records, names, strict=True) if name]
    rest = {"index": index.encode(), "graph": graph.opcodes, "names": names, "outside": outside}
    probe = np.zeros(1, np.uint8)  # comes back read-only if the net's own arrays do
    return {"version": VERSION, "params": params, KEY: {**rest, "probe": probe}}, arrays


def pack_ties(records: list[Record]) -> tuple[bytes, list[Any]]:
    """Say how some tensors of several graphs overlap, for `_tie`."""
    index, _ = index_of(Graph(entries=list(records)))
    return index.encode(), [record.array for record in records]


def unpack(net: Any, packed: dict[str, Any]) -> Any:
    """The state that `pack` was given, with its arrays placed and any keys added since."""
    with running_or_new() as session:
        state = _run(net, packed, VERSION, session)
        added = {key: packed[key] for key in packed if key not in ("version", "params", KEY)}
        state = {**state, **added} if added and type(state) is dict else state
        return own_state(net, state, session)


def own_state(net: Any, state: Any, session: Session) -> Any:
    """Upgrade and check a net's unpacked state, which no opcode loop has seen it being given."""
    state = session.local(Upgrader)(net, state)
    if type(state) is ReplaceWith:
        raise LoadError(f"{dotted_name(net)} is a PortableNet whose base class cannot be upgraded")
    session.check_change(net, state)
    return state


def unpack_sharing(net: Any, packed: dict[str, Any]) -> Any:
    """The value in a state that `sharing` wrote. Its objects are listed for the later ones."""
    with running_or_new() as session:
        if packed["version"] == JOINING_VERSION:
            return _join(packed[KEY], session)
        value, exports = _run(packed[KEY].get("net", net), packed, SHARING_VERSION, session)
    if type(made := packed[KEY]["made"]) is not list:
        raise DamagedFileError("a PortableNet state has no list for its objects")
    made += exports
    return value


@frozen
def unpack_values(packed: dict[str, Any]) -> Any:
    """The same, for a state that is no net's own, such as the arguments with which one is made."""
    return unpack_sharing(None, packed)


def _join(joining: dict[str, Any], session: Session) -> Any:
    """Put the other pickler's copies in the place of a graph's own, and tie views to other nets."""
    value, rest = joining["value"], joining["packed"][KEY]
    made = rest["made"]
    first = len(made) - joining["count"]
    theirs = {id(made[number]): obj for number, obj in joining["theirs"]}
    for number, obj in joining["theirs"]:
        _point(obj, made[number])  # so that it stays tied to the graph's views of it
    if theirs:
        apart = {*map(id, (*rest["outside"], *made[:first])), *theirs}

        def parts(obj: Any) -> Iterable[Part]:
            return () if id(obj) in apart else live_parts(obj)

        def checked(holder: Any) -> Any:
            session.check_change(holder, None)
            return holder

        root = value, made[first:]
        holding = Holders(root, parts).holding(theirs)
        value, made[first:] = replace_within(
            root, holding, lambda obj: theirs.get(id(obj), obj), checked
        )
    for encoded, tensors in joining["ties"]:
        _tie(_decoded(encoded, session), tensors, session)
    return value


def _decoded(encoded: bytes, session: Session) -> Index:
    index, casting = Index.decode(encoded), session.placer.casting
    return casting.index(index)[0] if casting else index


def _tie(index: Index, tensors: list[Any], session: Session) -> None:
    """Move some loaded tensors into memory that they share, as an index lays them out."""
    found = [next(iter(ArrayFinder(tensor).arrays.values())) for tensor in tensors]
    params = {str(n): each.accessor.get(each.array) for n, each in enumerate(found)}
    array = _place(index, list(params), params, session)
    for tensor, entry in zip(tensors, index.entries, strict=True):
        _point(tensor, array(cast(View, entry)))


def _point(tensor: Any, source: Any) -> None:
    """Give a tensor the memory of another. In a load that imports nothing, both are lazy."""
    tensors = imported("torch", "Tensor") or ()
    if isinstance(tensor, tensors) and isinstance(source, tensors):
        tensor.data = source.data
    elif (old := _lazy_in(tensor)) and (new := _lazy_in(source)):
        old.record = new.record


def _lazy_in(tensor: Any) -> LazyArray | None:
    """The values of a lazy tensor, which may be inside a stub for ``Parameter(values)``."""
    values = (vars_of(tensor).get(ARGS) or [None])[0] if isinstance(tensor, Missing) else tensor
    return values if isinstance(values, LazyArray) else None


def _run(net: Any, packed: dict[str, Any], version: int, session: Session) -> Any:
    if packed["version"] != version:
        raise LoadError(
            f"the PortableNet state has version {packed['version']!r}, "
            f"but this gpupickle expects version {version}: upgrade gpupickle"
        )
    rest = packed[KEY]
    index = _decoded(rest["index"], session)

    def persistent_load(number: int) -> Any:
        if number == _NET:
            return net
        if number < _NET:
            return rest["made"][_NET - 1 - number]
        session.need.notice(rest["outside"][number])  # which may be the class of a part
        return rest["outside"][number]

    with session.nested():
        for library, device in rest.get("places", ()):  # for its device strings to follow
            session.placer.locate(library, device)
        array = _place(index, rest["names"], packed["params"], session)
        value = run_graph(rest["graph"], index, session, array, persistent_load)
    if session.is_bare:  # no `load` will see to the whole
        others = net, *rest["outside"], *rest.get("made", ())
        run_after_load(loaded_parts(value, apart_from=others), session)
        rest[_SESSION] = session
    return value


def session_of(packed: dict[str, Any]) -> Session | None:
    """The load that unpacked a state under another unpickler. It is given only once."""
    found: Session | None = packed[KEY].get("packed", packed)[KEY].pop(_SESSION, None)
    return found


def _place(
    index: Index, names: list[str | None], params: dict[str, Any], session: Session
) -> Callable[[View], Any]:
    """Fill the payloads with named arrays, and return the function that gives a view of one."""
    members: dict[int, list[tuple[View, str]]] = defaultdict(list)
    views = (entry for entry in index.entries if isinstance(entry, View))
    for entry, name in zip(views, names, strict=True):
        if name is not None:
            members[entry.payload].append((entry, name))
    targets = session.placer.locate_all(index)
    if session.placer.casting:  # for it to see whether the values fit
        params = {name: session.placer.cast(values) for name, values in params.items()}
    blocks = [
        session.placer.fill(_assemble(nbytes, members[n], params), *targets[n])
        for n, (nbytes, _, _) in enumerate(index.payloads)
    ]
    return lambda entry: blocks[entry.payload].view(entry.layout, entry.offset)


def _assemble(nbytes: int, members: list[tuple[View, str]], params: dict[str, Any]) -> Array:
    """Copy a payload's views into new memory. joblib's and Ray's own arrays are read-only."""
    host = allocate(nbytes)
    if len(members) != 1 or members[0][0].layout.nbytes != nbytes:
        host[:] = 0
    for (_, offset, layout), name in members:
        values = params.get(name)
        if not isinstance(values, np.ndarray | LazyArray) or values.shape != layout.shape:
            raise DamagedFileError(f"params[{name!r}] is not an array of shape {layout.shape}")
        np.copyto(view(host, layout, offset), np.asarray(values, numpy_dtype(layout.dtype)))
    return host


def is_mapped(packed: dict[str, Any]) -> bool:
    """Whether the outer unpickler is one that leaves NumPy arrays read-only."""
    packed = packed[KEY].get("packed", packed)
    return not packed[KEY]["probe"].flags.writeable


def make_writable(net: Any) -> None:
    """Copy a net's read-only NumPy arrays."""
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
