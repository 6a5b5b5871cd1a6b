"""Do another library's load call as `load` would, for `portable()` and for nested calls."""

import os
from collections.abc import Callable
from typing import Any

from gpupickle.errors import LoadError, MissingCodeError
from gpupickle.files.open import is_path, open_source
from gpupickle.files.source import HEAD
from gpupickle.loading import load_source
from gpupickle.unpickling.adapt import adapt
from gpupickle.unpickling.follow import follow_devices
from gpupickle.unpickling.options import LoadOptions
from gpupickle.unpickling.session import Session, active_session


def load_instead(file: Any, **options: Any) -> Any:
    """Load the next object of a file. `options` are the fields of `LoadOptions`.

    Where the file's own code or an import failed, this raises that very error, since the caller
    was written for a plain loader and may handle it.
    """
    try:
        with open_source(file) as source:
            return load_source(source, LoadOptions.of(keeps_shards=True, **options))
    except LoadError as error:
        is_passed_on = type(error) in (LoadError, MissingCodeError)
        if not (is_passed_on and error.__cause__):
            raise
        cause = error.__cause__
    raise cause


def load_and_follow(load: Callable[[Session], Any], **options: Any) -> Any:
    """Let a loader that cannot be replaced do its work, and then point the device fields."""
    outer, own = active_session(), LoadOptions.of(**options)
    with Session(outer.options.for_nested_load(own) if outer else own) as session:
        loaded = load(session)
        if session.placer.placement.has_moved:
            loaded = follow_devices(loaded, session.placer)
        return adapt(loaded, session, outer)


def first_bytes(file: Any) -> bytes:
    """The start of what a path or an open file holds, as far as it shows without being consumed."""
    if is_path(file):
        if not os.path.isfile(file):  # a FIFO gives its bytes only once
            return b""
        with open(file, "rb") as opened:
            return opened.read(HEAD)
    if hasattr(file, "peek"):
        return bytes(file.peek(HEAD))
    if not getattr(file, "seekable", bool)():
        return b""
    start, head = file.tell(), file.read(HEAD)
    file.seek(start)
    return head if type(head) is bytes else b""
