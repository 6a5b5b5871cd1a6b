"""Open what callers pass as `file`: a path, a binary file object or an fsspec URL."""

import contextlib
import io
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any

from gpupickle.errors import LoadError, OptionError
from gpupickle.files.location import Local, Location
from gpupickle.files.source import Source

File = str | os.PathLike[str] | IO[bytes]
StorageOptions = Mapping[str, Any] | None

BACKGROUND_SAVES: list[Any] = []  # the futures of this process's last saves, each with its `file`

_SUSPENDED: "weakref.WeakKeyDictionary[Any, tuple[Source, Source]]" = weakref.WeakKeyDictionary()
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]+"
_URL = f"({_SCHEME}::)*{_SCHEME}://|(simplecache|filecache|blockcache|cached)::"


def is_path(file: object) -> bool:
    """Whether `file` names a file, here or elsewhere, and is not an open one."""
    return isinstance(file, str | os.PathLike)


def saves_to(file: File) -> list[Any]:
    """The background saves that may be to a file, or into a folder.

    Only last names are compared. They are what a path and a URL of one file have in common.
    """

    def names(file: File) -> list[object]:
        if isinstance(file, str | os.PathLike):
            return [*reversed(os.path.realpath(file).split(os.sep)[-2:])]
        return [id(file)]

    return [save for save in BACKGROUND_SAVES.copy() if names(file)[0] in names(save.file)]


def wait_for_saves(file: File | Location) -> None:
    """Wait until a file is as this process last saved it, or warn that it never will be."""
    for save in saves_to(file.path if isinstance(file, Location) else file):
        save.wait_and_warn()


def is_url(file: object) -> bool:
    return isinstance(file, str) and ":" in file and bool(re.match(_URL, file))


def locate(file: str | os.PathLike[str], storage_options: StorageOptions = None) -> Location:
    """The place that a path or a URL names. ``~/`` is the home folder, unless one is so named."""
    path = shown = os.fsdecode(file)
    if is_url(file):
        from gpupickle.files.remote import locate_url

        return locate_url(path, storage_options or {})
    if path.startswith(("~/", "~" + os.sep)) and not os.path.isdir("~"):
        path = os.path.expanduser(path)
    return Local(path, shown)


@contextlib.contextmanager
def open_source(file: File | Location, storage_options: StorageOptions = None) -> Iterator[Source]:
    """Open a file to read. A `LoadError` that is raised meanwhile is given the file's name."""
    if isinstance(file, str | os.PathLike):
        file = locate(file, storage_options)
    wait_for_saves(file)
    with contextlib.ExitStack() as stack:
        if isinstance(file, Location):
            folder = os.path.abspath(file.parent().path) if isinstance(file, Local) else None
            source = Source(stack.enter_context(file.open()), file.shown, folder)
        else:
            check_open_file(file, "read", "loads")
            source = Source(file, *_whereabouts(file))
        with naming_errors(source.name):
            yield source


@contextlib.contextmanager
def naming_errors(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        if not str(error).startswith("cannot load "):
            error.args = (f"cannot load {name}: {error}",)
        raise


def check_open_file(file: object, method: str, alternative: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise OptionError(f"the file is open in text mode: open it with '{method[0]}b'")
    if not hasattr(file, method):
        raise OptionError(
            f"file must be a path, a URL or a binary file, not {type(file).__name__}; "
            f"for bytes in memory there is {alternative}"
        )


def _whereabouts(file: object) -> tuple[str, str | None]:
    name = getattr(file, "name", None)
    if isinstance(name, str) and os.path.isfile(name):
        return name, os.path.dirname(os.path.abspath(name))
    return "the data" if isinstance(file, io.BytesIO) else "the file", None


def suspend(source: Source, rest: Source) -> None:
    """Test a stream's closing checksum, and keep what was read too far for the file's next load."""
    if rest.outer is source and source.size is None:
        rest.file.raw.stays = True  # the writer of a pipe may have nothing more to say yet
        rest.head()
        rest.file.raw.stays = False
    elif not (source.has_read_ahead or (rest.outer and rest.head())):
        return
    with contextlib.suppress(TypeError):  # a file that cannot be weakly referenced
        _SUSPENDED[source.file] = source, rest
        source.file = None  # or the entry would keep its own key alive


def resume(source: Source) -> tuple[Source, Source]:
    """The file's source and the one to read from: as last left, unless the file has been moved."""
    with contextlib.suppress(KeyError, TypeError):
        earlier, rest = _SUSPENDED.pop(source.file)
        if source.size is None or source.position == earlier.position:
            earlier.file = source.file
            return earlier, rest if rest.head() else earlier
    return source, source
