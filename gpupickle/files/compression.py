"""Standard compressed streams, told by their first bytes."""

import importlib
import io
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from gpupickle.errors import OptionError, as_damage, require
from gpupickle.files.open import write_all
from gpupickle.files.source import Source, Window

_CHUNK = 1 << 20


class _ZlibReader(io.RawIOBase):
    """The one codec for which the standard library has no file class."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._codec = zlib.decompressobj()

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = self._codec.unconsumed_tail
            if self._codec.eof:  # another stream may follow, as it may for every other codec
                compressed = self._codec.unused_data or self._file.read(_CHUNK)
                if not compressed.startswith(b"x"):
                    return 0
                self._codec = zlib.decompressobj()
            compressed = compressed or self._file.read(_CHUNK)
            if data := self._codec.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed and not self._codec.eof:
                raise EOFError("the stream ends early")


def _zstd_compressor() -> Any:
    zstandard = require("zstandard", "zstd compression")
    return zstandard.ZstdCompressor(threads=-1, write_checksum=True).compressobj()


def _zstd_reader(file: Any) -> Any:
    zstandard = require("zstandard", "a zstd file")
    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)


class _LZ4Compressor:
    def __init__(self) -> None:
        frame = require("lz4.frame", "lz4 compression")
        self._codec = frame.LZ4FrameCompressor(content_checksum=True)
        self._header = self._codec.begin()
        self.flush = self._codec.flush

    def compress(self, data: bytes) -> bytes:
        header, self._header = self._header, b""
        return bytes(header + self._codec.compress(data))


class Codec(NamedTuple):
    magics: tuple[bytes, ...]
    reader: Callable[[Any], Any]
    compressor: Callable[[], Any]


_module = importlib.import_module  # bz2 and lzma are absent from some builds of Python

CODECS = {
    "zstd": Codec((b"\x28\xb5\x2f\xfd",), _zstd_reader, _zstd_compressor),
    "gzip": Codec(
        (b"\x1f\x8b\x08",),
        lambda file: _module("gzip").open(file),
        lambda: zlib.compressobj(wbits=31),  # unlike GzipFile, it writes no time and no name
    ),
    "bz2": Codec(
        (b"BZh",), lambda file: _module("bz2").open(file), lambda: _module("bz2").BZ2Compressor()
    ),
    "xz": Codec(
        (b"\xfd7zXZ\0",),
        lambda file: _module("lzma").open(file),
        lambda: _module("lzma").LZMACompressor(),
    ),
    "lzma": Codec(
        (b"]\0\0",),
        lambda file: _module("lzma").open(file),
        lambda: _module("lzma").LZMACompressor(_module("lzma").FORMAT_ALONE),
    ),
    "zlib": Codec((b"x\x01", b"x\x5e", b"x\x9c", b"x\xda"), _ZlibReader, zlib.compressobj),
    "lz4": Codec(
        (b"\x04\x22\x4d\x18",),
        lambda file: require("lz4.frame", "an lz4 file").open(file),
        _LZ4Compressor,
    ),
}


def codec_of(head: bytes) -> str | None:
    """The codec that a file beginning with `head` was compressed by, if any."""
    return next((name for name, codec in CODECS.items() if head.startswith(codec.magics)), None)


def compressor(name: str) -> Any:
    """A new object with `compress` and `flush`, or an error that lists the choices."""
    if not isinstance(name, str) or name not in CODECS:
        choices = ", ".join(map(repr, CODECS))
        raise OptionError(f"compress must be None or one of {choices}, not {name!r}")
    return CODECS[name].compressor()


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
    """A codec's reader, with its many kinds of error made into ours."""

    def __init__(self, name: str, source: Source) -> None:
        self._name = name
        self._reader = CODECS[name].reader(Window(source))
        self._ended = False  # or each of many nested streams would ask the next again and again

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with as_damage(f"its {self._name} stream is truncated or damaged"):
            count = 0 if self._ended else self._reader.readinto(memoryview(buffer)[: 2 * _CHUNK])
        self._ended = not count
        return int(count)


def decompressed(name: str, source: Source, limit: Callable[[int], int]) -> Source:
    """What the rest of `source` decompresses to, up to `limit(its compressed size)`."""
    file = io.BufferedReader(_Decompressing(name, source), _CHUNK)
    return Source(file, source.name, source.folder, lambda: limit(source.size or source.position))
