"""Read the zip files of ``theano.misc.pkl_utils.dump``, and the tar files of Blocks."""

from collections.abc import Callable
from typing import Any

from gpupickle.files.source import Source
from gpupickle.loading import detect
from gpupickle.loading.array_files import read_npy
from gpupickle.loading.members import Members
from gpupickle.unpickling.safe_loop import loop_for
from gpupickle.unpickling.session import Session

_THEANO_KINDS = ("cuda_ndarray", "gpuarray")


def _with_arrays(pickled: Source, session: Session, fetch: Callable[[str], Any]) -> Any:
    """Run a pickle whose persistent ids are strings, each of which stands for one array."""
    fetched: dict[str, Any] = {}

    def persistent_load(pid: str | bytes) -> Any:
        key = pid.decode() if isinstance(pid, bytes) else pid
        if key not in fetched:
            fetched[key] = fetch(key)
        return fetched[key]

    return loop_for(pickled, session, persistent_load).load()


def _placed(kind: str, host: Any, session: Session) -> Any:
    return session.placer.array(host, "theano") if kind in _THEANO_KINDS else host


def read_theano(archive: Members, session: Session) -> Any:
    def fetch(pid: str) -> Any:
        kind, _, name = pid.partition(".")
        member = archive.open(name)
        if kind == "gpuarray":
            detect.read(member, session)  # the name of its context
        return _placed(kind, read_npy(member, session), session)

    return _with_arrays(archive.open("pkl"), session, fetch)


def read_blocks(archive: Members, session: Session) -> Any:
    has_parameters = "_parameters" in archive.names
    parameters = detect.read(archive.open("_parameters"), session)[0] if has_parameters else {}

    def fetch(pid: str) -> Any:
        kind, *_, name = pid[2:].split(".", 2) if pid[1] == "1" else pid[1:].split(".", 1)
        return _placed(kind, parameters[name], session)

    return _with_arrays(archive.open("_pkl"), session, fetch)
