"""`dump_async`."""

import os
from concurrent.futures import Future
from typing import Any, cast

from gpupickle.errors import OptionError
from gpupickle.files import remote
from gpupickle.files.open import File
from gpupickle.saving import dump
from gpupickle.saving.pending import Pending


def dump_async(obj: Any, file: File, **options: Any) -> Future[None]:
    """Capture `obj` as it is now, and write the file that `dump` would in the background.

    The call first waits for the last background save, and returns once the arrays have been
    copied to the host. An object that cannot be saved raises here; a failure to write goes to the
    future. The program waits for the save before it exits.

    :param file: as for `dump`. Leave an open file alone until the future is done.
    :param options: those of `dump`, apart from ``gather``.
    """
    if options.get("gather"):
        raise OptionError(
            "dump_async cannot take gather=True, "
            "since every rank must learn how the save ended: use dump"
        )
    if isinstance(file, str | os.PathLike) and not remote.is_url(file):
        file = os.path.join(os.getcwd(), os.fsdecode(file))  # the program may change its folder
    save = Pending(file)
    dump(obj, cast(File, save), **options)
    return save
