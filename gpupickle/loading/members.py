"""The members of a zip or tar file, each as a source. Nothing is ever extracted to a path."""

import functools
import struct
import tarfile
import zipfile
from typing import IO, Any

import numpy as np
from zlib_ng import zlib_ng

from gpupickle.arrays.file_memory import Check, FileMemory
from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import DamagedFileError, TooLargeError, as_damage
from gpupickle.files.pulled import Pulled
from gpupickle.files.source import Source
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array
from gpupickle.loading.array_files import read_bytes
from gpupickle.loading.filling import Filler
from gpupickle.loading.lazy import LeftInFile
from gpupickle.unpickling.session import Session

_LOCAL_HEADER = struct.Struct("<4s22x2H")  # its signature, and the sizes of its name and extras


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
            self.whole = source.part(self._start, self.end - self._start)
            with as_damage("its zip archive is truncated or damaged"):
                self._zip = zipfile.ZipFile(self.whole.file)
            members = [m for m in self._zip.infolist() if not m.filename.endswith("/")]
            first = min((member.header_offset for member in self._zip.infolist()), default=0)
            if first <= 0 or self._start + first >= self.end:
                break
            self.end = self._start + first
        self._members = {member.filename: member for member in members}
        self.names = list(self._members)
        self._stream: tuple[str, IO[bytes]] | None = None  # the last that `_inflate` opened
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
        if member.compress_type != zipfile.ZIP_STORED and is_inert and name.endswith(".npy"):
            part = Source(
                Pulled(member.file_size, functools.partial(self._inflate, name)), self._source.name
            )
            left.cover(part, _checks(member))
            return part
        if member.compress_type != zipfile.ZIP_STORED:
            with as_damage(f"its member {name!r} is damaged"), self._zip.open(member) as stream:
                if not is_inert:
                    return Source(stream, self._source.name).spooled()
                start = left.spool.add(Source(stream))
            return left.spool.source.part(start, member.file_size)
        part = self.whole.part(self._offset(member), member.file_size)
        if is_inert and not name.endswith(".pkl"):
            left.cover(part, _checks(member))
        elif any(FileMemory(part, _checks(member)).failed_checks()):
            raise _failure(name)
        return part

    def read(self, name: str, nbytes: int | None = None) -> Array | LazyArray:
        """A member that holds raw values, or its first `nbytes`."""
        member = self._member(name)
        nbytes = member.file_size if nbytes is None else nbytes
        if member.compress_type != zipfile.ZIP_STORED or nbytes != member.file_size:
            return read_bytes(self.open(name), self._session, nbytes)
        if self._session.is_inert:
            self.whole.need(nbytes - self.whole.position)
            memory = self._session.local(LeftInFile).add(
                self._source, _checks(member), lambda: self._start + self._offset(member)
            )
            return LazyArray.of_bytes(memory, 0, nbytes)
        offset = self._offset(member)
        if self._mapped is not None and (self._start + offset) % 16 == 0:
            return np.frombuffer(self._mapped, np.uint8, nbytes, self._start + offset)
        filler = self._session.local(Filler)
        data, crc = filler.read_with_crc(self._source, self._start + offset, nbytes)
        if member.CRC not in (0, crc):
            raise _failure(name)
        return data

    def _inflate(self, name: str, position: int, view: memoryview) -> int:
        """Read from a compressed member. Going back in one means starting it again."""
        with as_damage(f"its member {name!r} is damaged"):
            if self._stream is None or self._stream[0] != name or self._stream[1].tell() > position:
                self._stream = name, self._zip.open(self._members[name])
            stream, self._stream = self._stream[1], None  # one that fails is of no more use
            stream.seek(position)
            data = stream.read(min(len(view), PIECE))
        self._stream = name, stream
        view[: len(data)] = data
        return len(data)

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members:
            raise self._lacks(name)
        return self._members[name]

    def _offset(self, member: zipfile.ZipInfo) -> int:
        """Where a stored member's bytes begin in the archive."""
        header = bytearray(_LOCAL_HEADER.size)
        if not 0 <= member.header_offset <= self.end - self._start - len(header):
            raise DamagedFileError(f"its member {member.filename!r} lies outside it")
        self._source.read_at(self._start + member.header_offset, memoryview(header))
        signature, *sizes = _LOCAL_HEADER.unpack(header)
        offset: int = member.header_offset + _LOCAL_HEADER.size + sum(sizes)
        if signature != b"PK\x03\x04" or self._start + offset + member.file_size > self.end:
            raise DamagedFileError(f"the header of its member {member.filename!r} is damaged")
        return offset


def _checks(member: zipfile.ZipInfo) -> list[Check]:
    """A member's checksum, if it has one: torch can be told to write none."""
    return [Check(0, member.file_size, member.CRC, _Crc32)] if member.CRC else []


class _Crc32:
    _value = 0

    def update(self, data: Any) -> None:
        self._value = zlib_ng.crc32(data, self._value)

    def intdigest(self) -> int:
        return self._value


def _failure(name: str) -> DamagedFileError:
    return DamagedFileError(f"it is damaged: its member {name!r} fails its checksum")
