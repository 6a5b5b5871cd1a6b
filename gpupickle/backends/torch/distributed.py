"""The folders of `torch.distributed.checkpoint`, read in one process and with no need of torch.

``.metadata`` is a pickle that says in which file, and where, each chunk of each tensor lies. A
chunk, or any value that is no tensor, is a small file of `torch.save`.
"""

import functools
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.backends.torch.rank_files import numbers_of, plain_tensor
from gpupickle.errors import DamagedFileError, as_damage
from gpupickle.files.source import Source
from gpupickle.loading import detect
from gpupickle.loading.folder import DISTRIBUTED_INDEX, Folder, naming_file
from gpupickle.loading.lazy import placed
from gpupickle.loading.ranks import Joined
from gpupickle.unpickling.session import Session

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
    """Read the index as stand-ins, in any load. The classes that it names are not the model's."""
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
