"""The members of a zip or tar file, each as a source. Nothing is ever extracted to a path."""

import contextlib
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupickle.errors import DamagedFileError, GPUPickleError, TooLargeError
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.loading.array_files import read_bytes
from gpupickle.unpickling.session import Session

_LOCAL_HEADER = 30
_CHUNK = 1 << 20


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """zipfile and tarfile raise errors of many kinds."""
    try:
        yield
    except (GPUPickleError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DamagedFileError(f"{what} is truncated or damaged: {error}") from error


class Members:
    """An archive in a source that can seek."""

    names: list[str]

    def open(self, name: str) -> Source:
        raise NotImplementedError

    def _lacks(self, name: str) -> DamagedFileError:
        return DamagedFileError(f"the archive has no member {name!r}")


class Tar(Members):
    def __init__(self, source: Source) -> None:
        self._whole = source.part(source.position, (source.size or 0) - source.position)
        with _blaming("its tar archive"), tarfile.open(fileobj=self._whole.file, mode="r:") as tar:
            self._members = {member.name: member for member in tar if member.isreg()}
        self.names = list(self._members)
        self.end = source.size or 0

    def open(self, name: str) -> Source:
        if name not in self._members:
            raise self._lacks(name)
        return self._whole.part(self._members[name].offset_data, self._members[name].size)


class Zip(Members):
    def __init__(self, source: Source, session: Session) -> None:
        self._source, self._session = source, session
        self._start, self.end = source.position, source.size or 0
        while True:  # zipfile finds the last of several archives that lie back to back
            self._whole = source.part(self._start, self.end - self._start)
            with _blaming("its zip archive"):
                self._zip = zipfile.ZipFile(self._whole.file)
            members = [m for m in self._zip.infolist() if not m.filename.endswith("/")]
            first = min((member.header_offset for member in self._zip.infolist()), default=0)
            if first <= 0 or self._start + first >= self.end:
                break
            self.end = self._start + first
        self._members = {member.filename: member for member in members}
        self.names = list(self._members)
        self._mapped = source.map() if session.policy.mmap else None
        limit = session.policy.limits.decompressed(self.end - self._start)
        if sum(member.file_size for member in members) > max(limit, self.end - self._start):
            raise TooLargeError.past(limit)
        if all(member.CRC or not member.file_size for member in members):
            session.found("checksums", "CRC-32")

    def open(self, name: str) -> Source:
        """A member, checked against its checksum as a whole before any of it is used."""
        member = self._member(name)
        if member.compress_type != zipfile.ZIP_STORED:
            with _blaming(f"its member {name!r}"), self._zip.open(member) as stream:
                return Source(stream, self._source.name).spooled()
        part = self._whole.part(self._offset(member), member.file_size)
        if self._session.policy.values or self._session.policy.verifies:
            checksum = 0
            while chunk := part.read_some(_CHUNK):
                checksum = zlib.crc32(chunk, checksum)
            if member.CRC not in (0, checksum):  # torch can be told to write none
                raise _failure(name)
            part.seek(0)
        return part

    def read(self, name: str, nbytes: int) -> Array:
        """The first `nbytes` of a member that holds raw values."""
        member, policy = self._member(name), self._session.policy
        if member.compress_type != zipfile.ZIP_STORED or nbytes != member.file_size:
            return read_bytes(self.open(name), self._session, nbytes)
        offset = self._offset(member)
        part = self._whole.part(offset, nbytes)
        if self._mapped is not None and (self._start + offset) % 16 == 0:
            return np.frombuffer(self._mapped, np.uint8, nbytes, self._start + offset)
        data = read_bytes(part, self._session, nbytes)
        if (policy.values or policy.verifies) and member.CRC not in (0, zlib.crc32(data.data)):
            if not policy.verifies:
                raise _failure(name)
            self._session.findings.damaged.append(data)
        return data

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members:
            raise self._lacks(name)
        return self._members[name]

    def _offset(self, member: Any) -> int:
        header = io.BytesIO(self._whole.part(member.header_offset, _LOCAL_HEADER).read(30))
        if header.read(4) != b"PK\x03\x04":
            raise DamagedFileError(f"the header of its member {member.filename!r} is damaged")
        header.seek(26)
        lengths = (int.from_bytes(header.read(2), "little") for _ in ("name", "extra field"))
        return int(member.header_offset + _LOCAL_HEADER + sum(lengths))


def _failure(name: str) -> DamagedFileError:
    return DamagedFileError(f"it is damaged: its member {name!r} fails its checksum")
