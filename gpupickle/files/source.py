"""A binary file being read, whether it can be mapped, can seek or can only stream."""

import io
import mmap
import os
import pickle
import pickletools
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpupickle.errors import TruncatedError, warn
from gpupickle.files.codecs import codec_of, first_expanded

HEAD = 512  # enough to tell any container, tar being the last to show itself
_GULP = 8 << 20
_SIP = 64 << 10
_COPY_ON_WRITE: dict[str, Any] = {"access": mmap.ACCESS_COPY}
if hasattr(mmap, "MADV_HUGEPAGE"):  # Linux, which would refuse a file larger than memory and swap
    _COPY_ON_WRITE = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)}
_LOCAL_FILES = (io.BufferedReader, io.BufferedRandom, io.FileIO)
# These claim to seek, but do it by decompressing everything again.
_SLOW_TO_SEEK = ("gzip", "bz2", "lzma", "zipfile", "lz4", "compression")


class Source:
    """Reads exactly what is asked for, never further, and checks sizes before it allocates.

    `size` is where the file ends, if it can seek. `folder` is where its companion files would be.
    """

    def __init__(self, file: Any, name: str = "the file", folder: str | None = None) -> None:
        self.file = file
        self.name = name
        self.folder = folder
        self.outer: Source | None = None  # the source that this one is decompressed from
        self.position = 0
        self.size: int | None = None
        self.descriptor = _descriptor(file)
        self._ahead = b""
        if _seeks(file):
            self.position = file.tell()
            file.seek(0, os.SEEK_END)
            self.size = file.tell()
            file.seek(self.position)

    @classmethod
    def of(cls, data: Any, name: str = "the data") -> "Source":
        """A source over bytes in memory."""
        return cls(io.BytesIO(data), name)

    def head(self, nbytes: int = HEAD) -> bytes:
        """The next bytes, left unread. A stream gives `HEAD` at most, or enough of a pickle."""
        if self.size is not None:
            head = self.read_some(nbytes)
            self.seek(self.position - len(head))
            return head
        may_wait = (self.outer or self).size is None  # as a pipe does, for what is not written yet
        while len(self._ahead) < HEAD and not (may_wait and _is_enough(self._ahead)):
            byte = self.file.read(1)
            if not byte:
                break
            self._ahead += byte
        return self._ahead

    @property
    def has_read_ahead(self) -> bool:
        """Whether this holds bytes that the file itself cannot give again."""
        return bool(self._ahead)

    def declare(self, nbytes: int) -> None:
        """Take note of the size that a file of ours gives in its header."""

    def read_ready(self) -> bytes:
        """Read at least one byte, unless the file has ended, and wait for no more than that."""
        read = getattr(self.file, "read1", self.file.read)
        data, self._ahead = self._ahead or read(_SIP) or b"", b""
        self.position += len(data)
        return data

    def unread(self, data: bytes) -> None:
        """Put back the bytes that were read last."""
        self.position -= len(data)
        if self.size is None:
            self._ahead = data + self._ahead
        else:
            self.file.seek(self.position)

    def need(self, nbytes: int) -> None:
        """Refuse a declared size that the file cannot hold."""
        end = self.position + nbytes
        if self.size is not None and end > self.size:
            raise _truncated(self.size, end)

    def read_some(self, nbytes: int) -> bytes:
        """Read `nbytes`, or fewer if the file ends first."""
        if self._ahead:
            data, self._ahead = self._ahead[:nbytes], self._ahead[nbytes:]
        else:  # a stream's bytes must turn up before room is made for them
            data = self.file.read(nbytes if self.size is not None else min(nbytes, _GULP)) or b""
        if len(data) < nbytes:
            gathered = io.BytesIO(data)
            gathered.seek(0, os.SEEK_END)
            while (rest := nbytes - gathered.tell()) and (more := self.file.read(min(rest, _GULP))):
                gathered.write(more)
            data = gathered.getvalue()
        self.position += len(data)
        return data

    def read(self, nbytes: int) -> bytes:
        """Read exactly `nbytes`."""
        if nbytes < HEAD and not self._ahead:
            data: bytes = self.file.read(nbytes) or b""  # most of a pickle is read so
            if len(data) == nbytes:
                self.position += nbytes
                return data
            self._ahead = data
        else:
            self.need(nbytes)
        data = self.read_some(nbytes)
        if len(data) < nbytes:
            raise _truncated(self.position, self.position + nbytes - len(data))
        return data

    def readline(self) -> bytes:
        """Read a line, with its end."""
        line = self.read(self._ahead.find(b"\n") + 1 or len(self._ahead))
        parts = [line]
        while not line.endswith(b"\n"):
            self.need(1)
            line = (
                self.file.readline(_GULP) if hasattr(self.file, "readline") else self.file.read(1)
            )
            if not line:
                raise _truncated(self.position, self.position + 1)
            self.position += len(line)
            parts.append(line)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> None:
        """Fill a buffer of bytes."""
        view = memoryview(buffer)
        self.need(len(view))
        while view:
            if self._ahead or not hasattr(self.file, "readinto"):
                data = self.read_some(min(len(view), _GULP))
                count = len(data)
                view[:count] = data
            else:
                count = self.file.readinto(view[: 4 * _GULP]) or 0
                self.position += count
            if not count:
                raise _truncated(self.position, self.position + len(view))
            view = view[count:]

    def seek(self, position: int) -> None:
        """Go to `position`. A stream can only go forward."""
        if self.size is not None:
            self.file.seek(position)
            self.position = position
        while self.position < position:
            self.read(min(position - self.position, _GULP))

    def read_at(self, position: int, view: memoryview) -> None:
        """Fill `view` from `position`. Threads may share a source that has a descriptor."""
        if self.descriptor is None:
            self.seek(position)
            self.readinto(view)
            return
        while view:
            count = os.preadv(self.descriptor, [view], position)
            if not count:
                raise _truncated(position, position + len(view))
            view, position = view[count:], position + count

    def read_parts(self, position: int, parts: Iterable[memoryview]) -> Iterator[memoryview]:
        """Fill one view after another from `position` on, and give each as soon as it is full."""
        for part in parts:
            self.read_at(position, part)
            position += len(part)
            yield part

    def map(self) -> mmap.mmap | None:
        """The whole file as copy-on-write memory, if it is a local one."""
        if type(self.file) not in _LOCAL_FILES or not self.size:
            return None
        try:
            return mmap.mmap(self.file.fileno(), 0, **_COPY_ON_WRITE)
        except OSError:
            return None

    def map_or_warn(self, is_aligned: bool = True) -> mmap.mmap | None:
        """Map the file for a caller who asked for that, or say that it cannot be done."""
        if not (mapped := self.map() if is_aligned else None):
            warn(f"{self.name} was read into memory: mmap needs a local, uncompressed file")
        return mapped

    def buffered(self, nbytes: int) -> "Source":
        """A source for the next `nbytes` that takes them from this one in a few large reads."""
        if self.descriptor is not None or type(self.file) is io.BytesIO:
            return self
        window = io.BufferedReader(Window(self, nbytes), min(max(nbytes, 1), _GULP))
        source = Source(window, self.name)
        source.position = self.position
        return source

    def part(self, start: int, nbytes: int) -> "Source":
        """A source for some of this one, which must be able to seek."""
        if start < 0 or nbytes < 0 or start + nbytes > (self.size or 0):
            raise _truncated(self.size or 0, start + nbytes)

        def pull(position: int, view: memoryview) -> int:
            self.read_at(start + position, view)
            return len(view)

        return Source(io.BufferedReader(Pulled(nbytes, pull)), self.name)

    def spooled(self) -> "Source":
        """The rest of this source as one that can seek, by way of a temporary file if need be."""
        if self.size is not None:
            return self
        spool = Spool()
        spool.add(self)
        spool.source.name, spool.source.folder = self.name, self.folder
        return spool.source


class Window(io.RawIOBase):
    """The next `nbytes` of a source, or all that is left of it, as an ordinary stream."""

    def __init__(self, source: Source, nbytes: int | None = None) -> None:
        self._source = source
        self._end = None if nbytes is None else source.position + nbytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        if self._end is not None:
            view = view[: self._end - self._source.position]
            self._source.readinto(view)
            return len(view)
        data = self._source.read_some(len(view))
        view[: len(data)] = data
        return len(data)


class Pulled(io.RawIOBase):
    """A file of known size whose bytes come from a function.

    `pull(position, view)` fills some or all of the view, and returns how much.
    """

    def __init__(self, nbytes: int, pull: Callable[[int, memoryview], int]) -> None:
        self._nbytes, self._pull = nbytes, pull
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._nbytes)[whence]
        if position < 0:
            raise OSError("cannot seek to before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._nbytes - self._position, 0)]
        count = self._pull(self._position, view) if view else 0
        self._position += count
        return count


class Tape:
    """A stream that keeps what is read from a source through it, to give that again."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.kept = io.BytesIO()

    def replay(self) -> Source:
        """A source that has what was kept, and then goes on where that ends."""
        self.kept.seek(0)
        return Source(self, self._source.name, self._source.folder)

    def read(self, nbytes: int) -> bytes:
        if not (data := self.kept.read(nbytes)):
            self.kept.write(data := self._source.read_some(nbytes))
        return data

    def readline(self, _: int) -> bytes:
        if not (line := self.kept.readline()):
            self.kept.write(line := self._source.readline())
        return line


def _seeks(file: Any) -> bool:
    if type(file).__module__.partition(".")[0] in _SLOW_TO_SEEK:
        return False
    try:
        return bool(file.seekable())
    except (AttributeError, OSError):
        return False


def _descriptor(file: Any) -> int | None:
    if type(file) not in _LOCAL_FILES or not hasattr(os, "preadv"):
        return None
    if type(getattr(file, "raw", file)) is not io.FileIO:
        return None
    file.flush()
    descriptor: int = file.fileno()
    return descriptor if stat.S_ISREG(os.fstat(descriptor).st_mode) else None


def _is_enough(data: bytes) -> bool:
    """Whether a head shows a pickle, which may be all that a pipe has for now."""
    if codec := codec_of(data):
        return first_expanded(codec, Source.of(data)).startswith(pickle.PROTO)
    if len(data) < 2 or not data.endswith(b"."):
        return False
    try:
        opcodes = list(pickletools.genops(data))
        if not data.startswith(pickle.PROTO):
            # A tar begins with a name, and "./" or "best." is a run of opcodes too. But only a
            # pickle keeps its stack in order. It may refer to the memo of one before it.
            got, put = ({n for op, n, _ in opcodes if kind in op.name} for kind in ("GET", "PUT"))
            earlier: Any = dict.fromkeys(got - put)
            pickletools.dis(data, io.StringIO(), earlier)
    except (ValueError, IndexError, DeprecationWarning):
        return False
    return True


def _truncated(size: int, needed: int) -> TruncatedError:
    return TruncatedError(f"it is truncated: it has {size:,} bytes, and needs {needed:,} or more")


class Spool:
    """A temporary file in which a load keeps the parts of a stream that it has to come back to."""

    def __init__(self) -> None:
        import tempfile  # which few loads need

        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as its source
        self.source = Source(file)
        weakref.finalize(self.source, file.close)

    def add(self, stream: Source, nbytes: int | None = None) -> int:
        """Copy the next bytes of a stream, or all of them, and return where they begin."""
        file = self.source.file
        start: int = file.seek(0, os.SEEK_END)
        window, gulp = Window(stream, nbytes), _GULP if nbytes is None else min(nbytes + 1, _GULP)
        while data := window.read(gulp):
            file.write(data)
        self.source.size = file.tell()
        file.flush()
        self.source.seek(0)
        return start
