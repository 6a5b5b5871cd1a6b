"""The names of temporary files, which say which process of which machine writes them."""

import contextlib
import functools
import os
import platform
import re
import zlib
from pathlib import Path

TEMPORARY = re.compile(
    r"\.(?P<of>.*)\.gpupickle-(?P<machine>[0-9a-f]{8})-(?P<process>[0-9]{1,9})"
    r"-(?P<tag>[0-9a-f]{12})\.tmp",
    re.DOTALL,
)


def temporary_name(name: str) -> str:
    """A new hidden name that says which file it is to become, and which process writes it."""
    return f".{name[:48]}.gpupickle-{machine_tag()}-{os.getpid()}-{os.urandom(6).hex()}.tmp"


@functools.cache
def machine_tag() -> str:
    """A tag that two processes share only if a process id means the same to both."""
    parts = [platform.node()]
    with contextlib.suppress(OSError):  # machines and containers may share a name
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return f"{zlib.crc32(repr(parts).encode()):08x}"
