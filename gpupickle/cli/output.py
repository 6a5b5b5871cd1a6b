"""What the commands share: their exit statuses, and printing text that came from a file."""

import sys
from collections.abc import Callable, Sequence

from gpupickle.errors import GPUPickleError, OptionError

FAILED, MISUSED, INTERRUPTED = 1, 2, 130


def printable(text: object) -> str:
    """Escape whatever a terminal would act on or cannot show."""
    safe = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    print("gpupickle:", "\n  ".join(map(printable, message.split("\n"))), file=sys.stderr)


def for_each_file(files: Sequence[str], action: Callable[[str], None]) -> int:
    """Run `action` on each file, even after one has failed. Returns the exit status."""
    status = 0
    for file in files:
        try:
            action(file)
        except BrokenPipeError:
            raise
        except (GPUPickleError, OSError, ImportError, MemoryError) as error:
            say(f"error: {error or type(error).__name__}")
            status = max(status, MISUSED if isinstance(error, OptionError) else FAILED)
    return status
