"""Write and read compressed files."""

import io
import zlib
from typing import Any, BinaryIO

from gpupickle.errors import OptionError, as_damage
from gpupickle.files.codecs import CODECS as CODECS
from gpupickle.files.codecs import codec_of as codec_of
from gpupickle.files.codecs import skip_filler
from gpupickle.files.disk import write_all
from gpupickle.files.limits import Budget
from gpupickle.files.source import Source

Compress = str | int | None

_BUFFER = 1 << 20
_DEFAULT_LEVEL = 3  # joblib's, for `compress=True`


def codec_for(compress: Compress) -> str | None:
    """The codec that `compress=` asks for. As in joblib, True or a level means zlib."""
    if compress is None or (isinstance(compress, str) and compress in CODECS):
        return compress
    if isinstance(compress, int) and 0 <= compress <= 9:
        return "zlib" if compress else None
    choices = ", ".join(map(repr, CODECS))
    raise OptionError(
        f"compress must be None, True, False, a level from 0 to 9 or one of {choices}, "
        f"not {compress!r}"
    )


def compressor(compress: Compress) -> Any:
    """A new object with `compress` and `flush`, or None if no compression is asked for."""
    name = codec_for(compress)
    if name and isinstance(compress, int):
        return zlib.compressobj(_DEFAULT_LEVEL if compress is True else compress)
    return CODECS[name].compressor() if name else None


class Compressing:
    """A file that compresses what is written to it. `finish` ends the stream."""

    def __init__(self, file: BinaryIO, codec: Any) -> None:
        self._file = file
        self._codec = codec

    def write(self, data: bytes) -> None:
        write_all(self._file, memoryview(self._codec.compress(data)))

    def finish(self) -> None:
        write_all(self._file, memoryview(self._codec.flush()))


class _Decompressing(io.RawIOBase):
    """What a run of streams of one codec expands to. It reads no further than it is asked to."""

    def __init__(self, name: str, source: Source, budget: Budget) -> None:
        self.count = 0  # of the bytes that it has given
        self._budget = budget
        self.stays = False  # whether the end of the present stream counts as the end of the file
        self._name = name
        self._source = source
        self._chunks = CODECS[name].expand(source)
        self._ready = memoryview(b"")
        self._ended = False  # or each of many nested streams would ask the next again and again

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with as_damage(f"its {self._name} stream is truncated or damaged"):
            while not (self._ready or self._ended):
                if (chunk := next(self._chunks, None)) is not None:
                    self._ready = memoryview(chunk)
                elif self.stays:
                    break
                else:
                    self._begin_next_stream()
        count = min(len(buffer), len(self._ready))
        self._budget.spend(count)
        self.count += count
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _begin_next_stream(self) -> None:
        skip_filler(self._source)
        self._ended = codec_of(self._source.head()) != self._name
        self._chunks = CODECS[self._name].expand(self._source)


class Decompressed(Source):
    """What the rest of a source expands to, as far as the budget goes."""

    def __init__(self, codec: str, outer: Source, budget: Budget) -> None:
        stream = io.BufferedReader(_Decompressing(codec, outer, budget), _BUFFER)
        super().__init__(stream, outer.name, outer.folder)
        self.outer, self._budget = outer, budget

    def declare(self, nbytes: int) -> None:
        self._budget.declare(nbytes)

    def need(self, nbytes: int) -> None:
        """Refuse a declared size that is past the limit, before any of it is expanded."""
        self._budget.check(self.position + nbytes - self.file.raw.count)
