"""The compressed files of joblib 0.9 and older: "ZF", a length in hexadecimal, and zlib."""

from gpupickle.files import compression
from gpupickle.files.source import Source
from gpupickle.unpickling.session import Session

_HEADER = 21  # some versions pad it with one more space


def open_zfile(source: Source, session: Session) -> Source:
    source.read(_HEADER + (source.head()[_HEADER : _HEADER + 1] == b" "))
    session.found("checksums", "zlib")
    return compression.Decompressed("zlib", source, session.budget)
