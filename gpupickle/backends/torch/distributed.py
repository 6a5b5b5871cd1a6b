"""The folders of `torch.distributed.checkpoint`, read in one process and with no need of torch.

``.metadata`` is a pickle that says in which file, and where, each chunk of each tensor lies. A
chunk, or any value that is no tensor, is a small file of `torch.save`.
"""

import functools
import math
from typing import Any

import numpy as np

from gpupickle.arrays.computed import Box, shape_of
from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import DamagedFileError, as_damage
from gpupickle.files.source import Source
from gpupickle.format.strides import Array, Layout, extent
from gpupickle.loading import detect
from gpupickle.loading.folder import DISTRIBUTED_INDEX, Folder, naming_file
from gpupickle.loading.lazy import placed
from gpupickle.objects.stand_ins import ARGS
from gpupickle.unpickling.options import Imports, LoadOptions
from gpupickle.unpickling.session import Session

_Chunk = tuple[Box, LazyArray]
_DAMAGED = f"its {DISTRIBUTED_INDEX} is damaged"


def read_checkpoint(folder: Folder, session: Session) -> Any:
    """Return the dict that was saved, with each tensor whole."""
    inert = session
    if not session.is_inert:
        inert = Session(LoadOptions(imports=Imports.NONE, limits=session.options.limits))
        inert.limit_by(folder)
    metadata = _read_metadata(folder, session)
    with as_damage(_DAMAGED):
        places = {
            (index.fqn, _numbers(vars(index).get("offset"))): place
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
        starts = {_numbers(chunk.offsets): None for chunk in entry.chunks}
        chunks = [_chunk(start or (), read(inert, name, start)) for start in starts]
        return _joined(name, _numbers(entry.size) or (), chunks)

    root: dict[Any, Any] = {}
    room = folder.size or 0  # many tensors may be made of the same chunks
    with as_damage(_DAMAGED, (AttributeError, LookupError, TypeError, ValueError, RecursionError)):
        for name, entry in entries:
            if "chunks" not in vars(entry):
                value = read(session, name, None)
            elif session.is_inert:
                value = tensor(name, entry)
            else:
                with inert:
                    value = tensor(name, entry)
            room -= value.nbytes if isinstance(value, LazyArray) else 0
            session.budget.check(-room)
            if isinstance(value, LazyArray) and not session.is_inert:
                value = placed(value, np.asarray(value), session.placer, "torch")
            *steps, last = paths.get(name, (name,))
            functools.reduce(lambda at, step: at.setdefault(step, {}), steps, root)[last] = value
        return _with_lists(root)


def _read_metadata(folder: Folder, session: Session) -> Any:
    """Read the index as stand-ins, in any load. The classes that it names are not the model's."""
    with Session(LoadOptions(imports=Imports.NONE, limits=session.options.limits)) as own:
        own.limit_by(folder)
        with naming_file(DISTRIBUTED_INDEX):
            return detect.read(folder.open(DISTRIBUTED_INDEX), own)[0]


def _numbers(size: Any) -> tuple[int, ...] | None:
    """The numbers in a stand-in for a `torch.Size`."""
    return None if size is None else tuple(vars(size)[ARGS][0])


def _chunk(start: tuple[int, ...], value: Any) -> _Chunk:
    array = value if isinstance(value, LazyArray) else vars(value)[ARGS][0]  # as in a Parameter
    if not isinstance(array, LazyArray) or any(type(n) is not int for n in start):
        raise TypeError("a chunk is not a plain tensor")
    return tuple(slice(at, at + n) for at, n in zip(start, array.shape, strict=True)), array


def _joined(name: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> LazyArray:
    """One array of the chunks that the ranks wrote."""
    first = chunks[0][1]
    extent(Layout.dense(first.record.layout.dtype, shape))
    whole = tuple(slice(0, length) for length in shape)
    chunks = [(box, array) for box, array in chunks if array.nbytes]
    if sum(math.prod(array.shape) for _, array in chunks) != math.prod(shape) or any(
        _overlap(box, whole) != box or array.dtype != first.dtype for box, array in chunks
    ):
        raise DamagedFileError(f"the chunks of {name!r} do not make up its shape {shape}")
    if len(chunks) == 1:
        return chunks[0][1]

    def values_in(wanted: Box) -> Array:
        values = np.zeros(shape_of(wanted), first.dtype)
        for box, array in chunks:
            if common := _overlap(box, wanted):
                values[_within(common, wanted)] = array.part(_within(common, box))
        return values

    return LazyArray.computed(shape, first.dtype, values_in, [x for _, x in chunks] or [first])


def _overlap(one: Box, other: Box) -> Box | None:
    pairs = zip(one, other, strict=True)
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return box if all(axis.start < axis.stop for axis in box) else None


def _within(inner: Box, outer: Box) -> Box:
    """A box as it is counted from the corner of one that holds it."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def _with_lists(value: Any) -> Any:
    """Make lists again of what flattening has numbered. It makes a dict's own keys strings."""
    if type(value) is not dict or not value:
        return value
    if value.keys() == set(range(len(value))):
        return [_with_lists(value[number]) for number in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}
