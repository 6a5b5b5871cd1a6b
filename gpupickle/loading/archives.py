"""Zip and tar files: tell from the members which tool wrote one."""

import base64
import codecs
import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from gpupickle.errors import LoadError, as_damage
from gpupickle.files.codecs import codec_of, first_expanded
from gpupickle.files.source import HEAD, Source
from gpupickle.imports import ours
from gpupickle.loading.array_files import read_npy
from gpupickle.loading.detect import NPY_MAGIC, is_known, read
from gpupickle.loading.members import Members, Tar, Zip
from gpupickle.unpickling.session import Session

_APPLE_DOUBLE = b"\0\5\x16\7"  # begins the "._name" in which macOS keeps a file's attributes
_SERIALIZED = ":serialized:"  # where stable-baselines3 puts a pickle in its JSON
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a]")
# Protocol 0 is text too. Such a pickle soon fills its memo, or else is one plain value.
_TEXT_PICKLE = re.compile(rb"p[01]\r?\n|\n\.\s*\Z|\A(N|\(t)\.\Z")


def torch_folder(names: Sequence[str]) -> str | None:
    """The folder in which a torch zip has all its members."""
    folder = names[0].partition("/")[0] + "/" if names else ""
    markers = {f"{folder}version", f"{folder}.data/version"}
    return folder if f"{folder}data.pkl" in names and markers & {*names} else None


def export_folder(names: Sequence[str]) -> str | None:
    """The folder in which an archive of `torch.export` has its members. Before 2.8 it was ""."""
    folder = names[0].partition("/")[0] + "/" if names else ""
    if "serialized_exported_program.json" in names:
        return ""
    return folder if f"{folder}archive_format" in names else None


def _has(*members: str) -> Callable[[Sequence[str]], bool]:
    return lambda names: {*members} <= {*names}


# For each kind of archive: a tool's name for it, how to tell it, and its reader.
_TOOLS: dict[str, list[tuple[str, Callable[[Sequence[str]], Any], str]]] = {
    "zip": [
        ("torch zip", torch_folder, "backends.torch.files.read_zip"),
        ("Theano zip", _has("pkl"), "backends.theano.arrays.read_theano"),
    ],
    "tar": [
        ("torch tar", _has("storages", "tensors", "pickle"), "backends.torch.files.read_tar"),
        ("Blocks tar", _has("_pkl"), "backends.theano.arrays.read_blocks"),
    ],
}


def read_zip(source: Source, session: Session) -> Any:
    return _read_archive("zip", source, session)


def read_tar(source: Source, session: Session) -> Any:
    return _read_archive("tar", source, session)


def _read_archive(kind: str, source: Source, session: Session) -> Any:
    """Read a "zip" or a "tar" as the tool that wrote it would, or else as a dict by member."""
    source = source.spooled()
    archive = Zip(source, session) if kind == "zip" else Tar(source, session)
    tool = next((tool for tool in _TOOLS[kind] if tool[1](archive.names)), None)
    is_export = kind == "zip" and export_folder(archive.names) is not None
    if is_export and session.is_lazy:
        tool = "torch export", export_folder, "backends.torch.programs.read_export"
    if tool:
        name, _, reader = tool
        session.found("containers", name, instead_of=kind)
        result = ours(reader)(archive, session)
    elif is_export:
        raise LoadError(
            "it is an archive of torch.export: open the program with torch.export.load, "
            "or its arrays with gpupickle.weights"
        )
    elif kind == "zip" and _has("config.json", "model.weights.h5")(archive.names):
        raise LoadError("it is a Keras 3 archive: open it with keras.saving.load_model")
    else:
        names = [name for name in archive.names if not _is_macos_note(archive, name)]
        result = {name: _read_member(archive, name, session) for name in names}
        if kind == "zip" and result and all(name.endswith(".npy") for name in result):
            session.found("containers", "npz", instead_of=kind)
            result = {name.removesuffix(".npy"): value for name, value in result.items()}
    archive.finish()
    source.seek(archive.end)
    return result


def _read_member(archive: Members, name: str, session: Session) -> Any:
    """Read a member. One that is no checkpoint comes as text or bytes."""

    def unpack(fields: dict[str, Any]) -> Any:
        if _SERIALIZED not in fields:
            return fields
        blob = Source.of(base64.b64decode(fields[_SERIALIZED]))
        return read(blob, session)[0] if is_known(blob) else fields

    source = archive.open(name)
    try:
        with as_damage("it is damaged", (ValueError, TypeError, RecursionError)):
            head = source.head()
            if head.startswith(NPY_MAGIC):  # spared the look at its end that any other file gets
                return read_npy(source, session)
            if _is_checkpoint(source):
                return read(source, session)[0]
            data = source.read(source.size or 0)
            if _SERIALIZED.encode() in data:
                with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
                    return json.loads(data, object_hook=unpack)
    except LoadError as error:
        error.args = (f"in its member {name!r}, {error}",)
        raise
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _is_macos_note(archive: Members, name: str) -> bool:
    is_hidden = name.rpartition("/")[2].startswith("._")
    return is_hidden and archive.open(name).head().startswith(_APPLE_DOUBLE)


def _is_checkpoint(member: Source) -> bool:
    """Whether a member is of a kind that we read. A compressed vocabulary, for one, is not."""
    head = member.head()
    if _is_note(head) or not is_known(member):
        return False
    if codec := codec_of(head):
        inner = first_expanded(codec, member)[:HEAD]
        member.seek(0)
        return not inner or (not _is_note(inner) and is_known(Source.of(inner)))
    return True


def _is_note(head: bytes) -> bool:
    """Whether a member is text for people, which may begin as a pickle or a zlib stream does."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return not (_CONTROL.search(head) or _TEXT_PICKLE.search(head))
