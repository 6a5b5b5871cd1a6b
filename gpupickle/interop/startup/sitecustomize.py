"""Cover a Python that a program has started, after it has run its own `sitecustomize`.

That may be a Python of any version, with or without gpupickle, so this file has no new syntax.
"""

import os
import sys

if __name__ == "sitecustomize":
    _HERE = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    _THIS = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, _THIS)
        try:
            if os.environ.get("GPUPICKLE_RUN"):
                from gpupickle.interop.run import cover_child

                cover_child()
        except (ImportError, SyntaxError, TypeError):  # it lacks gpupickle, or is too old for it
            pass
