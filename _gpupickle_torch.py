"""Cover a Python of `gpupickle run` that ``PYTHONPATH`` has not reached, when it imports torch.

torch calls this at the end of every import, and fails if it does. So it is apart from the package,
which it imports only within a run.
"""

import contextlib
import os
import sys


def cover() -> None:
    if os.environ.get("GPUPICKLE_RUN"):
        with contextlib.suppress(ImportError):
            from gpupickle.interop.run import cover_child, is_covered

            if not is_covered():
                # torch has all its names by now, and nothing of ours would see its import end.
                vars(sys.modules["torch"].__spec__)["_initializing"] = False
                cover_child()
