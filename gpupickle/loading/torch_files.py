"""Tell the files of ``torch.save`` from others. The torch backend reads them."""

from typing import Any

from gpupickle.imports import import_name

_MAGIC = 0x1950A86A20F9469CFC6C

_SPELLINGS = b"\x8a\x0a" + _MAGIC.to_bytes(10, "little") + b".", b"L%dL\n." % _MAGIC


def zip_folder(names: list[str]) -> str | None:
    """The folder in which a torch zip has all its members."""
    folder = names[0].partition("/")[0] + "/" if names else ""
    markers = {f"{folder}version", f"{folder}.data/version"}
    return folder if f"{folder}data.pkl" in names and markers & {*names} else None


def is_legacy(head: bytes) -> bool:
    return any(spelling in head[:28] for spelling in _SPELLINGS)


def reader(name: str) -> Any:
    return import_name("gpupickle.backends.torch.files", name)
