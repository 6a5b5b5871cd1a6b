"""Zip and tar files: tell from the members which tool wrote one."""

import base64
import contextlib
import json
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.errors import DamagedFileError, LoadError
from gpupickle.files.source import Source
from gpupickle.loading import array_files, detect, torch_files
from gpupickle.loading.members import Members, Tar, Zip
from gpupickle.unpickling.safe_loop import machine_for
from gpupickle.unpickling.session import Session

_THEANO_KINDS = ("cuda_ndarray", "gpuarray")
_SERIALIZED = ":serialized:"  # where stable-baselines3 puts a pickle in its JSON


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and not head.startswith(pickle.PROTO)


def read_zip(source: Source, session: Session) -> Any:
    source = source.spooled()
    archive = Zip(source, session)
    with _leaving(source, archive.end):
        if folder := torch_files.zip_folder(archive.names):
            session.found("containers", "torch zip", instead_of="zip")
            return torch_files.reader("read_zip")(archive, folder, session)
        if "pkl" in archive.names:
            session.found("containers", "Theano zip", instead_of="zip")
            return _read_theano(archive, session)
        if {"config.json", "model.weights.h5"} <= {*archive.names}:
            raise LoadError("it is a Keras 3 archive: open it with keras.saving.load_model")
        if archive.names and all(name.endswith(".npy") for name in archive.names):
            session.found("containers", "npz", instead_of="zip")
            return {name[:-4]: _read_member(archive, name, session) for name in archive.names}
        return {name: _read_member(archive, name, session) for name in archive.names}


def read_tar(source: Source, session: Session) -> Any:
    source = source.spooled()
    archive = Tar(source)
    with _leaving(source, archive.end):
        if {"storages", "tensors", "pickle"} <= {*archive.names}:
            session.found("containers", "torch tar", instead_of="tar")
            return torch_files.reader("read_tar")(archive, session)
        if "_pkl" in archive.names:
            session.found("containers", "Blocks tar", instead_of="tar")
            return _read_blocks(archive, session)
        return {name: _read_member(archive, name, session) for name in archive.names}


@contextlib.contextmanager
def _leaving(source: Source, end: int) -> Iterator[None]:
    yield
    source.seek(end)


def _read_member(archive: Members, name: str, session: Session) -> Any:
    """A member that is no checkpoint comes as text or bytes."""
    source = archive.open(name)
    try:
        if source.head() and detect.is_known(source):
            return detect.read(source, session)[0]
        data = source.read(source.size or 0)
        if _SERIALIZED.encode() in data:
            return json.loads(data, object_hook=lambda fields: _unpack_json(fields, session))
    except LoadError as error:
        error.args = (f"in its member {name!r}, {error}",)
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedFileError(f"its member {name!r} is damaged: {error}") from error
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _unpack_json(fields: dict[str, Any], session: Session) -> Any:
    if _SERIALIZED not in fields:
        return fields
    return detect.read(Source.of(base64.b64decode(fields[_SERIALIZED])), session)[0]


def _with_arrays(pickled: Source, session: Session, fetch: Callable[[str], Any]) -> Any:
    """Run a pickle whose persistent ids are strings, each of which stands for one array."""
    fetched: dict[str, Any] = {}

    def persistent_load(pid: str | bytes) -> Any:
        key = pid.decode() if isinstance(pid, bytes) else pid
        if key not in fetched:
            fetched[key] = fetch(key)
        return fetched[key]

    return machine_for(pickled, session, persistent_load).load()


def _placed(kind: str, host: Any, session: Session) -> Any:
    return session.array(host, "theano") if kind in _THEANO_KINDS else host


def _read_theano(archive: Members, session: Session) -> Any:
    """What `theano.misc.pkl_utils.dump` wrote."""

    def fetch(pid: str) -> Any:
        kind, _, name = pid.partition(".")
        member = archive.open(name)
        if kind == "gpuarray":
            detect.read(member, session)  # the name of its context
        return _placed(kind, array_files.read_npy(member, session), session)

    return _with_arrays(archive.open("pkl"), session, fetch)


def _read_blocks(archive: Members, session: Session) -> Any:
    has_parameters = "_parameters" in archive.names
    parameters = _read_member(archive, "_parameters", session) if has_parameters else {}

    def fetch(pid: str) -> Any:
        kind, *_, name = pid[2:].split(".", 2) if pid[1] == "1" else pid[1:].split(".", 1)
        return _placed(kind, parameters[name], session)

    return _with_arrays(archive.open("_pkl"), session, fetch)
