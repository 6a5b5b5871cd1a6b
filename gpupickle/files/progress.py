"""A progress bar on the standard error stream."""

import contextlib
from collections.abc import Callable, Iterator

Progress = Callable[[int], None]  # told of each further number of bytes done


@contextlib.contextmanager
def progress_bar(shown: bool, verb: str, total: int) -> Iterator[Progress | None]:
    """Yield a function to be told of each further number of bytes, or None if not `shown`."""
    if not shown:
        yield None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # The file being written may be the standard output, which rich would otherwise take over.
    with progress.Progress(
        *columns, console=console.Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
        bar.update(task, completed=total)
