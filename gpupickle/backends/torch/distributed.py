"""Open the checkpoints that several ranks have written, as one model."""

import functools
import itertools
import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from gpupickle.arrays.allocate import allocate
from gpupickle.arrays.lazy import LazyArray
from gpupickle.arrays.memory import address_of
from gpupickle.errors import DamagedFileError, LoadError, as_damage, listing
from gpupickle.files.source import Source
from gpupickle.imports import LOCK, imported
from gpupickle.loading import detect
from gpupickle.loading.folder import DISTRIBUTED_INDEX, Folder, OneRankError, naming_file, series_of
from gpupickle.loading.joined import Joined, joined_among
from gpupickle.loading.lazy import placed
from gpupickle.loading.native import run_graph
from gpupickle.objects.arrays import named_arrays
from gpupickle.objects.attributes import has_slots
from gpupickle.objects.stubs import ARGS, Missing
from gpupickle.objects.walk import reach
from gpupickle.unpickling.session import Session

# The folders of `torch.distributed.checkpoint`, read in one process and with no need of torch.
# ``.metadata`` is a pickle that says in which file, and where, each chunk of each tensor lies. A
# chunk, or any value that is no tensor, is a small file of `torch.save`.

_DAMAGED = f"its {DISTRIBUTED_INDEX} is damaged"


def read_checkpoint(folder: Folder, session: Session) -> Any:
    """Return the dict that was saved, with each tensor whole."""
    lazy = session
    if not session.is_lazy:
        lazy = Session.lazy(limits=session.options.limits)
        lazy.limit_by(folder)
    metadata = _read_metadata(folder, session)
    with as_damage(_DAMAGED):
        places = {
            (index.fqn, _corner(vars(index).get("offset"))): place
            for index, place in metadata.storage_data.items()
        }
        names = sorted({place.relative_path for place in places.values()})
        entries, paths = metadata.state_dict_metadata.items(), dict(metadata.planner_data or {})
    folder.require(names, DISTRIBUTED_INDEX)
    files = {name: folder.keep(name) for name in names}

    def read(reader: Session, name: str, offsets: tuple[int, ...] | None) -> Any:
        place = places[name, offsets]
        part: Source = files[place.relative_path].part(place.offset, place.length)
        with naming_file(place.relative_path):
            return detect.read(part, reader)[0]

    def tensor(name: str, entry: Any) -> LazyArray:
        corners = dict.fromkeys(numbers_of(chunk.offsets) for chunk in entry.chunks)
        chunks = {corner: plain_tensor(read(lazy, name, corner)) for corner in corners}
        first = chunks[min(chunks)]
        joined = Joined(numbers_of(entry.size), first.record.layout.dtype)
        joined.add(chunks)
        if not joined.is_whole:
            shape = joined.layout.shape
            raise DamagedFileError(f"the chunks of {name!r} do not make up its shape {shape}")
        return first if first.shape == joined.layout.shape else joined.as_array()

    root: dict[Any, Any] = {}
    room = folder.size or 0  # many tensors may be made of the same chunks
    with as_damage(_DAMAGED, (AttributeError, LookupError, TypeError, ValueError, RecursionError)):
        for name, entry in entries:
            if "chunks" not in vars(entry):
                value = read(session, name, None)
            elif session.is_lazy:
                value = tensor(name, entry)
            else:
                with lazy:
                    value = tensor(name, entry)
            room -= value.nbytes if isinstance(value, LazyArray) else 0
            session.budget.check(-room)
            if isinstance(value, LazyArray) and not session.is_lazy:
                value = placed(value, np.asarray(value), session.placer, "torch")
            *steps, last = paths.get(name, (name,))
            functools.reduce(lambda at, step: at.setdefault(step, {}), steps, root)[last] = value
        return _with_lists(root)


def _read_metadata(folder: Folder, session: Session) -> Any:
    """Read the index as stubs, in any load. The classes that it names are not the model's."""
    with Session.lazy(limits=session.options.limits) as own:
        own.limit_by(folder)
        with naming_file(DISTRIBUTED_INDEX):
            return detect.read(folder.open(DISTRIBUTED_INDEX), own)[0]


def _corner(size: Any) -> tuple[int, ...] | None:
    return None if size is None else numbers_of(size)


def _with_lists(value: Any) -> Any:
    """Make lists again of what flattening has numbered. It makes a dict's own keys strings."""
    if type(value) is not dict or not value:
        return value
    if value.keys() == set(range(len(value))):
        return [_with_lists(value[number]) for number in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}


# The files that each rank writes with ``torch.save``, as under FSDP, read as one model.
# A DTensor or a ShardedTensor says in its pickle where its rank's chunk lies in the whole tensor.
# So the files' names only tell which of them go together.

Chunks = dict[tuple[int, ...], Any]  # a rank's tensors, by where they begin in the whole one

_CHECKPOINT = re.compile(r"(?i)^[^.]+$|\.(pth?|bin|ckpt|pkl|pickle|tar)\b")
_NO_MODEL = re.compile(r"(?i)optim|extra|sched|rng|random")
_MOST_RANKS = 1 << 20
_NO_SHARD = "a sharded tensor in it is not as torch writes them"


# One rank's tensor


class _UnjoinableError(LoadError):
    """A tensor's parts are no boxes of it. A plain `LoadError` would leave a stub."""


class _Tied(dict[Any, Joined]):
    """A load's tensors by their chunks, so that those which share memory on a rank stay tied."""


def whole_tensor(args: tuple[Any, ...], state: Any, session: Session) -> Any:
    """The plain tensor for a sharded one, or None if the caller can use a rank's part.

    `args` are those of torch's ``_rebuild_wrapper_subclass``. A lazy load gets an array that
    cannot be read until it has the other ranks' chunks.
    """
    is_in_group = imported("torch.distributed", "is_initialized") or bool
    if not session.is_lazy and (session.options.keeps_shards or is_in_group()):
        return None
    with as_damage(_NO_SHARD):
        dtype, shape = args[1], numbers_of(args[2])
        chunks, ranks = _local(shape, state[1]) if has_slots(state) else _shards(state)
        if session.is_lazy:
            chunks = {corner: plain_tensor(chunk) for corner, chunk in chunks.items()}
            key = shape, *((corner, x.record[:5]) for corner, x in chunks.items() if x.nbytes)
            joined = Joined(shape, dtype.__qualname__, ranks)
            joined = session.local(_Tied).setdefault(key, joined) if key[1:] else joined
            joined.add(chunks)
            return joined.as_array()
        whole = [chunk for chunk in chunks.values() if tuple(chunk.shape) == shape]
    if not whole:
        raise OneRankError()
    return whole[0]


def plain_tensor(value: Any) -> LazyArray:
    """The array in a stub for a tensor, such as a Parameter."""
    array = value if isinstance(value, LazyArray) else vars(value)[ARGS][0]
    if not isinstance(array, LazyArray):
        raise TypeError("a chunk is not a plain tensor")
    return array


def numbers_of(size: Any) -> tuple[int, ...]:
    """The numbers in a `torch.Size`, in a stub for one, or in a list."""
    return tuple(vars(size)[ARGS][0] if isinstance(size, Missing) else size)


def _shards(state: tuple[Any, ...]) -> tuple[Chunks, int]:
    """The chunks in a ShardedTensor's state, and the number of ranks."""
    shards, _, group, *_ = state
    chunks = {numbers_of(shard.metadata.shard_offsets): shard.tensor for shard in shards}
    return chunks, group.global_world_size


def _local(shape: tuple[int, ...], state: dict[str, Any]) -> tuple[Chunks, int]:
    """The chunk in a DTensor's state, and the number of ranks."""
    spec, local = state["_spec"], state["_local_tensor"]
    sizes, place = _mesh_shape(spec.mesh), spec.mesh._coordinate_on_dim
    if place is None:  # this rank is not in the mesh
        return {}, math.prod(sizes)
    cuts = []
    for placement, count, index in zip(spec.placements, sizes, place, strict=True):
        if (kind := type(placement).__name__) in ("Shard", "_StridedShard"):
            cuts.append((placement.dim, count, index, getattr(placement, "split_factor", 1)))
        elif kind != "Replicate":
            raise _UnjoinableError(
                f"it has a DTensor placed as {kind}, whose parts cannot be joined"
            )
    # A strided cut is FSDP's, of what tensor parallelism has cut before along the same axis.
    corner, lengths = [0] * len(shape), list(shape)
    for number, (axis, _, _, factor) in enumerate(cuts):
        if factor not in (1, math.prod(cut[1] for cut in cuts[number + 1 :] if cut[0] == axis)):
            raise _UnjoinableError(
                "it has a DTensor with interleaved parts, which cannot be joined"
            )
    for axis, count, index, _ in sorted(cuts, key=lambda cut: cut[3]):
        step = -(-lengths[axis] // count)  # as `torch.chunk` cuts
        start = min(step * index, lengths[axis])
        corner[axis] += start
        lengths[axis] = min(step, lengths[axis] - start)
    stored = plain_tensor(local).shape if isinstance(local, Missing) else tuple(local.shape)
    if stored != tuple(lengths) and not (0 in stored and 0 in lengths):
        raise _UnjoinableError(
            f"it has a DTensor of shape {shape} that is not cut as torch.chunk cuts"
        )
    return {tuple(corner): local}, math.prod(sizes)


def _mesh_shape(mesh: Any) -> tuple[int, ...]:
    """A mesh was a tensor of ranks, then had a layout of nested sizes, and now has one an axis."""

    def size(nested: Any) -> int:
        return nested if type(nested) is int else math.prod(map(size, nested))

    if "mesh" in vars(mesh):
        return tuple(vars(mesh)["mesh"].shape)
    layout = mesh._layout
    sizes = [axis.shape for axis in layout.axes] if hasattr(layout, "axes") else layout.shape
    return (sizes,) if type(sizes) is int else tuple(map(size, sizes))


# A folder


def read_ranks(folder: Folder, session: Session) -> Any:
    """Return the object that the ranks saved, or NotImplemented if no files are ranks' models.

    Each sharded tensor is whole. Any other value is that of the first rank to have it.
    """
    if session.is_lazy:
        return _read_joined(folder, session)
    with LOCK:
        from gpupickle.saving.builder import Hooks
        from gpupickle.saving.pickler import pickle_graph
        from gpupickle.saving.writing import index_of

    with Session.lazy(limits=session.options.limits) as lazy:
        lazy.limit_by(folder)
        if (whole := _read_joined(folder, lazy)) is NotImplemented:
            return whole
        # The load goes on as that of the file which `convert` would write.
        graph = pickle_graph(whole, Hooks(by_value=False))
        index, packing = index_of(graph)
        blocks = []
        for number, place in enumerate(session.placer.locate_all(index)):
            host = allocate(index.payloads[number].nbytes)
            packing.fetch(number, 0, address_of(host), host.nbytes)
            blocks.append(session.placer.fill(host, *place))
    return run_graph(
        graph.opcodes, index, session, lambda x: blocks[x.payload].view(x.layout, x.offset)
    )


def _read_joined(folder: Folder, session: Session) -> Any:
    def read(name: str) -> tuple[Any, dict[str, Joined]]:
        with naming_file(name):
            obj = detect.read(folder.keep(name), session)[0]
            with as_damage(_NO_SHARD):
                return obj, joined_among(named_arrays(obj))

    found = {}
    for series, names in _candidates(folder).items():
        obj, tensors = read(names[0])
        if any("rank" in series.lower() or not x.is_whole for x in tensors.values()):
            found[series] = names, obj, tensors
    if len(found) > 1:
        raise LoadError(
            f"it has several sets of ranks' files, {listing(list(found))}: "
            "put the one that you want in a folder of its own"
        )
    if not found:
        return NotImplemented
    ((names, whole, tensors),) = found.values()
    for name in names[1:]:
        obj, others = read(name)
        _add_absent_keys(whole, obj)
        for key, other in others.items():
            joined = tensors.setdefault(key, other)
            if (joined.layout, joined.ranks) != (other.layout, other.ranks):
                raise DamagedFileError(
                    f"{name!r} is of another save than the rest: {key!r} differs"
                )
            joined.add(other.chunks)
    _check_complete(tensors, names)
    total = sum(joined.layout.nbytes for joined in {*tensors.values()})
    session.budget.check(total - (folder.size or 0))  # a chunk may be one value, broadcast
    return whole


def _candidates(folder: Folder) -> dict[str, list[str]]:
    """The numbered files by series. An optimizer's and the like count only if they are alone."""
    found = defaultdict(list)
    for name in sorted(filter(_CHECKPOINT.search, folder.names()), key=lambda x: (len(x), x)):
        if folder.has(name):
            found[series_of(name)].append(name)
    models = [series for series in found if not _NO_MODEL.search(series)] or found
    return {series: found[series] for series in models if series != found[series][0]}


def _add_absent_keys(whole: Any, part: Any) -> None:
    """Take in the layers that only some ranks have, as the stages of a pipeline do."""

    def merge(pair: tuple[Any, Any]) -> list[tuple[Any, Any]]:
        ours, theirs = pair
        if not (isinstance(ours, dict) and isinstance(theirs, dict)):
            return []
        return [(ours.setdefault(key, value), value) for key, value in theirs.items()]

    reach([(whole, part)], merge, key=lambda pair: id(pair[1]))


def _check_complete(tensors: dict[str, Joined], names: list[str]) -> None:
    partial = [key for key, joined in tensors.items() if not joined.is_whole]
    if not partial:
        return
    count, absent = tensors[partial[0]].ranks, []
    before, _, after = series_of(names[0]).partition("*")
    if len(names) < count and "*" not in after:
        numbers = [name.removeprefix(before).removesuffix(after) for name in names]
        present = set(map(int, numbers))
        first = int("-of-" in after or count in present)  # some count their files from 1
        lacking = (n for n in range(first, first + count) if n not in present)
        width = min(map(len, numbers)) if any(x.startswith("0") for x in numbers) else 1
        absent = [f"{before}{n:0{width}}{after}" for n in itertools.islice(lacking, _MOST_RANKS)]
    reason = f"it lacks {listing(absent)}" if absent else "a rank's file is missing or out of place"
    raise DamagedFileError(f"{reason}, so its chunks do not make up {listing(partial, 3)}")
