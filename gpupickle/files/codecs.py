"""The standard compressed streams: how each begins, and how one is made and read."""

import importlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from gpupickle.errors import require

_CHUNK = 2 << 20
_ZSTD_RUN = 1  # the type of a block that has one byte, whatever its size
_SKIPPABLE = b"\x2a\x4d\x18"  # ends the magic of a frame that readers skip


class Feed(Protocol):
    """Where a codec gets its bytes. It gives back those that lie beyond its stream."""

    def read(self, nbytes: int) -> bytes: ...
    def read_ready(self) -> bytes: ...
    def unread(self, data: bytes) -> None: ...


class Codec(NamedTuple):
    magics: tuple[bytes, ...]
    expand: Callable[[Feed], Iterator[bytes]]  # one stream, in chunks of bounded size
    compressor: Callable[[], Any]


def _expand_with(decompressor: Callable[[], Any]) -> Callable[[Feed], Iterator[bytes]]:
    def expand(feed: Feed) -> Iterator[bytes]:
        codec, chunk = decompressor(), b""
        while not codec.eof:
            data = getattr(codec, "unconsumed_tail", b"")  # only zlib does not keep this itself
            if not (chunk or data or (data := feed.read_ready())):
                raise EOFError("the stream ends early")
            yield (chunk := codec.decompress(data, _CHUNK))
        feed.unread(codec.unused_data or b"")

    return expand


def _expand_zstd(feed: Feed) -> Iterator[bytes]:
    """Expand a frame block by block, since zstd's decompressor takes no bound on its output."""
    zstandard = require("zstandard", "a zstd file")
    codec, start = zstandard.ZstdDecompressor().decompressobj(), feed.read(5)
    header = start + feed.read(zstandard.frame_header_size(start) - len(start))
    codec.decompress(header)
    is_last = 0
    while not is_last:
        block = feed.read(3)
        size, flags = divmod(int.from_bytes(block, "little"), 8)
        kind, is_last = divmod(flags, 2)
        yield codec.decompress(block + feed.read(1 if kind == _ZSTD_RUN else size))
    if not codec.eof:
        yield codec.decompress(feed.read(4))  # the checksum


def _zstd_compressor() -> Any:
    zstandard = require("zstandard", "zstd compression")
    return zstandard.ZstdCompressor(threads=-1, write_checksum=True).compressobj()


class _LZ4Compressor:
    def __init__(self) -> None:
        frame = require("lz4.frame", "lz4 compression")
        self._codec = frame.LZ4FrameCompressor(content_checksum=True)
        self._header = self._codec.begin()
        self.flush = self._codec.flush

    def compress(self, data: bytes) -> bytes:
        header, self._header = self._header, b""
        return bytes(header + self._codec.compress(data))


_module = importlib.import_module  # bz2 and lzma are absent from some builds of Python
_expand_lzma = _expand_with(lambda: _module("lzma").LZMADecompressor())

CODECS = {
    "zstd": Codec((b"\x28\xb5\x2f\xfd",), _expand_zstd, _zstd_compressor),
    "gzip": Codec(
        (b"\x1f\x8b\x08",),
        _expand_with(lambda: zlib.decompressobj(wbits=31)),
        lambda: zlib.compressobj(wbits=31),  # unlike GzipFile, it writes no time and no name
    ),
    "bz2": Codec(
        (b"BZh",),
        _expand_with(lambda: _module("bz2").BZ2Decompressor()),
        lambda: _module("bz2").BZ2Compressor(),
    ),
    "xz": Codec((b"\xfd7zXZ\0",), _expand_lzma, lambda: _module("lzma").LZMACompressor()),
    "lzma": Codec(
        (b"]\0\0",),
        _expand_lzma,
        lambda: _module("lzma").LZMACompressor(_module("lzma").FORMAT_ALONE),
    ),
    "zlib": Codec(
        (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda"), _expand_with(zlib.decompressobj), zlib.compressobj
    ),
    "lz4": Codec(
        (b"\x04\x22\x4d\x18",),
        _expand_with(lambda: require("lz4.frame", "an lz4 file").LZ4FrameDecompressor()),
        _LZ4Compressor,
    ),
}


def codec_of(head: bytes) -> str | None:
    """The codec that a file beginning with `head` was compressed by, if any."""
    return next((name for name, codec in CODECS.items() if head.startswith(codec.magics)), None)


def skip_filler(feed: Feed) -> None:
    """Pass over what may lie between streams: zeros, and the skippable frames of zstd and lz4."""
    while data := feed.read_ready():
        if not (data := data.lstrip(b"\0")):
            continue
        feed.unread(data)
        if data[0] >> 4 != 5 or data[1:4] != _SKIPPABLE:
            return
        feed.read(int.from_bytes(feed.read(8)[4:], "little"))


def first_expanded(name: str, feed: Feed) -> bytes:
    """The first bytes that a stream expands to, or none if it is damaged or too short for any."""
    try:
        return next(filter(None, CODECS[name].expand(feed)))
    except Exception:  # each codec has errors of its own
        return b""
