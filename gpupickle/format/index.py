"""The index: what the payloads are, and which values the graph takes from the table."""

import functools
import json
from typing import Any, NamedTuple

from gpupickle.errors import DamagedFileError
from gpupickle.format.strides import Layout, check_bounds
from gpupickle.versions import Distribution, Versions


class Payload(NamedTuple):
    """A run of raw bytes, and where it lived."""

    nbytes: int
    library: str
    device: str


class View(NamedTuple):
    """An array: a layout laid over a payload."""

    payload: int
    offset: int
    layout: Layout


class Global(NamedTuple):
    """A class or function, which the writer need not have been able to import."""

    module: str
    qualname: str


Entry = View | Global | str  # a string names a device

# A file that does not list its "classes" is taken to use those of every package but these.
_OF_ARRAYS = {"numpy", "ml_dtypes", "torch", "cupy", "cupyx", "jax", "jaxlib"}

_json = json.JSONEncoder(separators=(",", ":")).encode


class Index(NamedTuple):
    """What a file's index says."""

    payloads: list[Payload]
    entries: list[Entry]
    versions: Versions  # the writer's
    has_stubs: bool = False  # holds objects that the writer had only stubs for

    def encode(self) -> bytes:
        """The index as JSON. Its two long lists are written row by row, which is twice as fast."""
        layouts: dict[Layout, int] = {}
        entries = [
            f"[{entry.payload},{entry.offset},{layouts.setdefault(entry.layout, len(layouts))}]"
            if type(entry) is View
            else _json(entry)
            for entry in self.entries
        ]
        fields = {
            "writer": _json(self.versions.writer),
            "distributions": _json(self.versions.distributions),
            "classes": _json(self.versions.classes),
            "companions": _json(self.versions.companions),
            "relayed": _json(self.has_stubs),
            "payloads": f"[{','.join(map(functools.cache(_json), self.payloads))}]",
            "layouts": _json(list(layouts)),
            "entries": f"[{','.join(entries)}]",
        }
        return b"{%s}" % ",".join(f'"{name}":{text}' for name, text in fields.items()).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Index":
        """Parse an index, and check that each array lies within its payload."""
        try:
            fields = json.loads(data)
            payloads = [_payload(*row) for row in fields["payloads"]]
            layouts = [Layout(d, tuple(n), tuple(s)) for d, n, s in fields["layouts"]]
            entries = [_entry(row, payloads, layouts) for row in fields["entries"]]
            return cls(payloads, entries, _versions(fields), bool(fields["relayed"]))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise DamagedFileError(f"the index is not valid: {error}") from error


def _versions(fields: dict[str, Any]) -> Versions:
    writer = {name: str(version) for name, version in fields["writer"].items()}
    listed, companions = (
        [Distribution(*map(str, row)) for row in fields.get(key, ())]
        for key in ("distributions", "companions")
    )
    classes = fields.get("classes", writer.keys() - _OF_ARRAYS)
    return Versions(writer, listed, sorted(map(str, classes)), companions)


@functools.lru_cache(maxsize=64, typed=True)  # most models have few sizes of array
def _payload(nbytes: Any, library: Any, device: Any) -> Payload:
    if (type(nbytes), type(library), type(device)) != (int, str, str) or nbytes < 0:
        raise ValueError("a payload needs a size, a library and a device")
    return Payload(nbytes, library, device)


def _entry(row: Any, payloads: list[Payload], layouts: list[Layout]) -> Entry:
    if type(row) is str:
        return row
    if len(row) == 2 and type(row[0]) is type(row[1]) is str:
        return Global(*row)
    payload, offset, layout = row
    if not (type(payload) is type(offset) is type(layout) is int) or payload < 0 or layout < 0:
        raise ValueError("an array needs a payload, an offset and a layout")
    check_bounds(layouts[layout], offset, payloads[payload].nbytes)
    return View(payload, offset, layouts[layout])
