"""The members of a zip or tar file, each as a source. Nothing is ever extracted to a path."""

import functools
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpupickle.arrays.file_memory import Check, FileMemory
from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import DamagedFileError, TooLargeError, as_damage
from gpupickle.files.source import Source
from gpupickle.format.strides import Array
from gpupickle.loading.array_files import read_bytes
from gpupickle.loading.lazy import LeftInFile
from gpupickle.unpickling.session import Session

_LOCAL_HEADER = 30


class Members:
    """An archive in a source that can seek."""

    names: list[str]
    end: int  # where it ends in the source

    def open(self, name: str) -> Source:
        raise NotImplementedError

    def _lacks(self, name: str) -> DamagedFileError:
        return DamagedFileError(f"the archive has no member {name!r}")


class Tar(Members):
    def __init__(self, source: Source) -> None:
        self._whole = source.part(source.position, (source.size or 0) - source.position)
        with (
            as_damage("its tar archive is truncated or damaged"),
            tarfile.open(fileobj=self._whole.file, mode="r:") as tar,
        ):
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
            with as_damage("its zip archive is truncated or damaged"):
                self._zip = zipfile.ZipFile(self._whole.file)
            members = [m for m in self._zip.infolist() if not m.filename.endswith("/")]
            first = min((member.header_offset for member in self._zip.infolist()), default=0)
            if first <= 0 or self._start + first >= self.end:
                break
            self.end = self._start + first
        self._members = {member.filename: member for member in members}
        self.names, self.whole = list(self._members), self._whole
        self._mapped = source.map() if session.options.mmap else None
        limit = session.options.limits.decompressed(self.end - self._start)
        if sum(member.file_size for member in members) > max(limit, self.end - self._start):
            raise TooLargeError.past(limit)
        if all(member.CRC or not member.file_size for member in members):
            session.found("checksums", "CRC-32")

    def open(self, name: str) -> Source:
        """Open a member, and test its checksum. An inert load puts that off, but for a pickle."""
        member, is_inert = self._member(name), self._session.is_inert
        left = self._session.local(LeftInFile)
        if member.compress_type != zipfile.ZIP_STORED:
            with as_damage(f"its member {name!r} is damaged"), self._zip.open(member) as stream:
                if not is_inert:
                    return Source(stream, self._source.name).spooled()
                start = left.spool.add(Source(stream))
            return left.spool.source.part(start, member.file_size)
        part = self._whole.part(self._offset(member), member.file_size)
        if is_inert and not name.endswith(".pkl"):
            left.cover(part, _checks(member))
        elif any(FileMemory(part, _checks(member)).failed_checks()):
            raise _failure(name)
        return part

    def read(self, name: str, nbytes: int) -> Array | LazyArray:
        """The first `nbytes` of a member that holds raw values."""
        member = self._member(name)
        if member.compress_type != zipfile.ZIP_STORED or nbytes != member.file_size:
            return read_bytes(self.open(name), self._session, nbytes)
        offset = self._offset(member)
        part = self._whole.part(offset, nbytes)
        if self._session.is_inert:
            memory = self._session.local(LeftInFile).add(self._whole, _checks(member), offset)
            return LazyArray.of_bytes(memory, 0, nbytes)
        if self._mapped is not None and (self._start + offset) % 16 == 0:
            return np.frombuffer(self._mapped, np.uint8, nbytes, self._start + offset)
        data = read_bytes(part, self._session, nbytes)
        if member.CRC not in (0, _crc32([data])):
            raise _failure(name)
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


def _checks(member: zipfile.ZipInfo) -> list[Check]:
    """A member's checksum, if it has one: torch can be told to write none."""
    return [Check(0, member.file_size, member.CRC, _crc32)] if member.CRC else []


def _crc32(chunks: Iterable[Any]) -> int:
    return functools.reduce(lambda checksum, chunk: zlib.crc32(chunk, checksum), chunks, 0)


def _failure(name: str) -> DamagedFileError:
    return DamagedFileError(f"it is damaged: its member {name!r} fails its checksum")
