"""The members of a zip or tar file, each as a source. Nothing is ever extracted to a path."""

import functools
import io
import struct
import tarfile
import zipfile
from typing import IO, Any

import numpy as np
from zlib_ng import zlib_ng

from gpupickle.arrays.file_memory import Check, FileMemory
from gpupickle.arrays.lazy import LazyArray
from gpupickle.errors import DamagedFileError, LoadError, as_damage
from gpupickle.files.compression import Decompressed
from gpupickle.files.limits import Budget, Limits
from gpupickle.files.source import Pulled, Source, Spool, Window
from gpupickle.format.framing import PIECE
from gpupickle.format.strides import Array
from gpupickle.loading.array_files import ArrayReader, read_bytes
from gpupickle.loading.lazy import LazyBytes
from gpupickle.unpickling.session import Session

_LOCAL_HEADER = struct.Struct("<4s2xH18x2H")  # signature, flags, and sizes of name and extras
_END = struct.Struct("<10xH2LH")  # the directory's entries, size and offset; the comment's size
_END_64 = struct.Struct("<32x3Q20x")  # the first three again, and then a locator
_ENCRYPTED, _HAS_END_MARK, _UTF8 = 0x1, 0x2, 0x800  # among a member's flags
# zipfile expands a block of these whole, to gigabytes if it says so, whatever the member's size.
_UNBOUNDED = {zipfile.ZIP_BZIP2: "bz2", zipfile.ZIP_LZMA: "lzma", 93: "zstd"}


class Members:
    """An archive in a source that can seek."""

    names: list[str]
    end: int  # where it ends in the source

    def open(self, name: str) -> Source:
        raise NotImplementedError

    def finish(self) -> None:
        """Check what reading has passed over."""

    def _lacks(self, name: str) -> DamagedFileError:
        return DamagedFileError(f"the archive has no member {name!r}")


class Tar(Members):
    def __init__(self, source: Source, session: Session) -> None:
        self.end, size = source.size or 0, (source.size or 0) - source.position
        self._whole = source.part(source.position, size)
        self._members: dict[str, tarfile.TarInfo] = {}
        with as_damage("its tar archive is truncated or damaged"):
            self._tar = tarfile.TarFile(fileobj=self._whole.file)
            for member in self._tar:
                if member.isreg():
                    self._members[member.name] = member
                elif member.islnk():  # a second name of an earlier member
                    self._members[member.name] = self._members[member.linkname]
            # tarfile takes a damaged header, or the lack of one, for the end.
            if any(self._whole.part(self._tar.offset, tarfile.BLOCKSIZE).head()):
                raise DamagedFileError("its tar archive has a damaged header")
        self.names = list(self._members)
        _spend(session, sum(member.size for member in self._members.values()), size)

    def open(self, name: str) -> Source:
        if name not in self._members:
            raise self._lacks(name)
        member = self._members[name]
        if member.issparse():
            with as_damage(f"its member {name!r} is damaged"):
                stream: Any = self._tar.extractfile(member)
                return Source(Window(Source(stream)), self._whole.name).spooled()
        return self._whole.part(member.offset_data, member.size)


class Zip(Members):
    """A zip's directory has no checksum, so it is compared with the headers of the members."""

    def __init__(self, source: Source, session: Session) -> None:
        self._source, self._session = source, session
        self._start, self.end = source.position, source.size or 0
        with as_damage("its zip archive is truncated or damaged"):
            self._open_first()
        members = [member for member in self._zip.infolist() if not member.filename.endswith("/")]
        self._members = {member.filename: member for member in members}
        self.names = list(self._members)
        self._unused = dict.fromkeys(self._zip.infolist())
        self._stream: tuple[str, IO[bytes]] | None = None  # the last that `_inflate` opened
        self._mapped = source.map() if session.options.mmap else None
        _spend(session, sum(member.file_size for member in members), self.end - self._start)
        if all(member.CRC or not member.file_size for member in members):
            session.found("checksums", "CRC-32")

    def _open_first(self) -> None:
        """Open the first of any archives that lie back to back. Each is found from its end."""
        while True:
            first, size, count = _last_archive(
                self._source.part(self._start, self.end - self._start)
            )
            if first <= 0:
                self.whole = self._source.part(self._start, size)
                self._zip = zipfile.ZipFile(self.whole.file)
                # zipfile counts its offsets from the start of the file, and not of the archive.
                first = min((member.header_offset for member in self._zip.infolist()), default=0)
            if not 0 < first < size:
                break
            self.end = self._start + first
        self.end = self._start + size
        found = len(self._zip.infolist())
        if (found - count) % 0x10000:  # old writers let the count wrap
            raise DamagedFileError(f"its zip directory is damaged: it lists {found} of {count}")

    def finish(self) -> None:
        """Check the entries that went unused, since a damaged name may be the reason."""
        for member in self._unused:
            self._offset(member)

    def open(self, name: str) -> Source:
        """Open a member, and test its checksum. A lazy load puts that off, but for a pickle."""
        member, is_lazy = self._member(name), self._session.is_lazy
        left = self._session.local(LazyBytes)
        if member.compress_type == zipfile.ZIP_DEFLATED and is_lazy and name.endswith(".npy"):
            part = Source(
                Pulled(member.file_size, functools.partial(self._inflate, name)), self._source.name
            )
            left.cover(part, _checks(member))
            return part
        if member.compress_type == zipfile.ZIP_STORED:
            part = self.whole.part(self._offset(member), member.file_size)
        else:
            spool = left.spool if is_lazy else Spool()
            with as_damage(f"its member {name!r} is damaged"):
                start = spool.add(self._expand(member), member.file_size)
            part = spool.source.part(start, member.file_size) if is_lazy else spool.source
        if is_lazy and not name.endswith(".pkl"):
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
        if self._session.is_lazy:
            self.whole.need(nbytes - self.whole.position)
            memory = self._session.local(LazyBytes).add(
                self._source, _checks(member), lambda: self._start + self._offset(member)
            )
            return LazyArray.of_bytes(memory, 0, nbytes)
        offset = self._offset(member)
        if self._mapped is not None and (self._start + offset) % 16 == 0:
            return np.frombuffer(self._mapped, np.uint8, nbytes, self._start + offset)
        reader = self._session.local(ArrayReader)
        data, crc = reader.read_with_crc(self._source, self._start + offset, nbytes)
        if member.CRC not in (0, crc):
            raise _failure(name)
        return data

    def _expand(self, member: zipfile.ZipInfo) -> Source:
        """A compressed member, as a stream."""
        if not (codec := _UNBOUNDED.get(member.compress_type)):
            return Source(self._zip.open(member))
        part = self.whole.part(self._offset(member), member.compress_size)
        stream = Source(io.BufferedReader(Window(part)))
        if codec == "lzma":  # give it the header of a file: its properties, and its size
            size = -1 if member.flag_bits & _HAS_END_MARK else member.file_size
            stream.unread(stream.read(9)[4:] + struct.pack("<q", size))
        # The member's size is spent already. This is for what a buffer reads beyond it.
        return Decompressed(codec, stream, Budget(Limits(), lambda: member.file_size))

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
        self._unused.pop(member := self._members[name], None)
        if member.flag_bits & _ENCRYPTED:
            raise LoadError(f"its member {name!r} is encrypted")
        return member

    def _offset(self, member: zipfile.ZipInfo) -> int:
        """Where a member's bytes begin in the archive, if its header agrees with the directory."""
        name = member.orig_filename.encode("utf-8" if member.flag_bits & _UTF8 else "cp437")
        header = bytearray(_LOCAL_HEADER.size + len(name))
        if not 0 <= member.header_offset <= self.end - self._start - len(header):
            raise DamagedFileError(f"its member {member.filename!r} lies outside it")
        self._source.read_at(self._start + member.header_offset, memoryview(header))
        signature, flags, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
        offset: int = member.header_offset + len(header) + extra_size
        is_stored = member.compress_type == zipfile.ZIP_STORED and not flags & _ENCRYPTED
        if (
            (signature, name_size) != (b"PK\3\4", len(name))
            or not header.endswith(name)
            or (is_stored and member.file_size != member.compress_size)
            or self._start + offset + member.compress_size > self.end
        ):
            raise DamagedFileError(f"the header of its member {member.filename!r} is damaged")
        return offset


def _last_archive(source: Source) -> tuple[int, int, int]:
    """Where the last zip in a source begins and ends, and how many members it says it has.

    zipfile tells none of that, and takes an earlier archive's zip64 record for the last one's.
    """
    size = source.size or 0
    for comment in 0, 0xFFFF:
        source.seek(start := max(size - _END_64.size - _END.size - comment, 0))
        tail = source.read(size - start)
        at = tail.rfind(b"PK\5\6", 0, len(tail) - _END.size + 4)
        if at >= (_END_64.size if start else 0):
            break
    else:
        raise ValueError("it has no directory")
    count, nbytes, offset, comment = _END.unpack_from(tail, at)
    end = min(start + at + _END.size + comment, size)
    if tail[:at][-20:].startswith(b"PK\6\7"):
        count, nbytes, offset = _END_64.unpack_from(tail, at := at - _END_64.size)
    return start + at - nbytes - offset, end, count


def _spend(session: Session, total: int, size: int) -> None:
    """Count the members of an archive against the limit, if they are more than it holds."""
    if total > size:
        session.budget.spend(total)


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
