"""The three layouts of ``torch.save``: a zip, the legacy stream, and before that a tar."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.backends.torch import programs, rebuilding
from gpupickle.backends.torch.script import gpus_in_archive, one_target
from gpupickle.backends.torch.storage import import_torch
from gpupickle.errors import DamagedFileError, LoadError, MissingCodeError, UnsafeError
from gpupickle.files.source import Source, Tape
from gpupickle.loading.archives import torch_folder
from gpupickle.loading.array_files import read_bytes
from gpupickle.loading.members import Members, Zip
from gpupickle.unpickling.safe import loop_for
from gpupickle.unpickling.scanning import Scanner
from gpupickle.unpickling.session import Session


def _unpickle(source: Source, session: Session, storage: Callable[..., Any]) -> Any:
    """Run a pickle whose persistent ids are storages, or classes beside their source code."""

    def persistent_load(pid: Any) -> Any:
        kind, *fields = pid
        kind = kind.decode() if isinstance(kind, bytes) else kind
        return {"storage": storage, "module": lambda cls, *_: cls}[kind](*fields)

    return loop_for(source, session, persistent_load).load()


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def read_zip(archive: Zip, session: Session) -> Any:
    folder = torch_folder(archive.names)
    if f"{folder}constants.pkl" not in archive.names:
        return _read_member(archive, session, "data")
    if session.is_lazy:
        module, constants = (_read_member(archive, session, n) for n in ("data", "constants"))
        return programs.script_weights(module, constants)
    return _load_script(archive, session)


def _load_script(archive: Zip, session: Session) -> Any:
    """Have torch load an archive, by the placement rules."""
    if not session.runs_code:
        raise UnsafeError(
            "it is not safe: it is TorchScript, which is code. gpupickle.weights reads its arrays"
        )
    if not session.names.can_import("torch"):
        raise MissingCodeError(
            "it is TorchScript, which needs torch: pip install torch. "
            "gpupickle.weights reads its arrays without"
        )
    for name in archive.names:  # torch would not test their checksums
        archive.open(name)
    file = archive.whole.file
    file.seek(0)
    target = one_target(gpus_in_archive(file) or ["cpu"], session)
    try:
        return import_torch().jit._serialization.load(file, map_location=target)
    except RuntimeError as error:
        raise LoadError(f"torch cannot load this TorchScript archive: {error}") from error


def _read_member(archive: Zip, session: Session, name: str) -> Any:
    """Run one of a zip's pickles. Its storages are in the folder of the same name."""
    folder = torch_folder(archive.names)
    order = f"{folder}byteorder"
    swapped = order in archive.names and archive.open(order).head() == b"big"
    made: dict[Any, Any] = {}

    def storage(kind: Any, key: Any, location: Any, count: int) -> Any:
        if key not in made or not count:  # empty ones share a key, whatever their dtypes
            dtype = rebuilding.dtype_of(kind)
            data = archive.read(f"{folder}{name}/{_text(key)}", count * dtype.itemsize)
            if swapped:
                data = np.asarray(data).view(f"u{dtype.word}").byteswap().view(np.uint8)
            made[key] = rebuilding.place(data, dtype, _text(location))
        return made[key]

    return _unpickle(archive.open(f"{folder}{name}.pkl"), session, storage)


def read_legacy(source: Source, session: Session) -> Any:
    """Read the legacy stream. Its data follows the object, but a `__setstate__` may need it."""
    for _ in ("magic number", "version", "system"):
        Scanner(source, session.budget).load()
    kinds: dict[Any, Any] = {}

    def note(pid: Any) -> None:
        if _text(pid[0]) == "storage":
            kinds.setdefault(_text(pid[2]), rebuilding.dtype_of(pid[1]))

    tape = Tape(source)
    Scanner(tape.replay(), session.budget, note).load()
    data: dict[str, Any] = {}
    for key in map(_text, _plain(source, session, list)):
        if key not in kinds:
            raise DamagedFileError(f"it lists a storage {key!r} that its object does not use")
        data[key] = read_bytes(source, session, _count(source) * kinds[key].itemsize)
    made: dict[str, Any] = {}

    def storage(kind: Any, key: Any, location: Any, count: int, part: Any = None) -> Any:
        if (key := _text(key)) not in made:
            made[key] = rebuilding.place(data.pop(key), kinds[key], _text(location))
        return rebuilding.slice_of(made[key], *part[1:]) if part else made[key]

    return _unpickle(Source.of(tape.kept.getvalue()), session, storage)


def read_tar(archive: Members, session: Session) -> Any:
    objects: dict[int, Any] = {}
    try:
        source = archive.open("storages")
        for _ in range(_plain(source, session, int)):
            key, location, kind = _plain(source, session, tuple)
            dtype = rebuilding.dtype_of(kind)
            data = read_bytes(source, session, _count(source) * dtype.itemsize)
            objects[key] = rebuilding.place(data, dtype, _text(location))
        for key, root, offset, count in _plain(source, session, list):
            objects[key] = rebuilding.slice_of(objects[root], offset, count)

        source = archive.open("tensors")
        for _ in range(_plain(source, session, int)):
            key, storage, _ = Scanner(source, session.budget).load()
            (rank,) = struct.unpack("<I4x", source.read(8))
            *numbers, offset = struct.unpack(f"<{2 * rank + 1}q", source.read(16 * rank + 8))
            shape, strides = (numbers[:rank], numbers[rank:]) if rank else ((0,), (1,))
            objects[key] = rebuilding.rebuild_tensor(objects[storage], offset, shape, strides)
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedFileError(
            f"its tables of storages and tensors are damaged: {error!r}"
        ) from error

    def persistent_load(pid: Any) -> Any:
        return pid[0] if isinstance(pid, tuple) else objects[int(pid)]

    return loop_for(archive.open("pickle"), session, persistent_load).load()


def _plain(source: Source, session: Session, kind: type) -> Any:
    value = loop_for(source, session).load()
    if type(value) is not kind:
        raise DamagedFileError(
            f"it has a {type(value).__name__} where torch wrote a {kind.__name__}"
        )
    return value


def _count(source: Source) -> int:
    return int.from_bytes(source.read(8), "little")
