"""The annotations of code that is stored by value.

From Python 3.14 on they are worked out only when they are asked for, and so may use names that
exist only for a type checker. Those are stored as text.
"""

import inspect
import sys
from typing import Any, ForwardRef

ARE_DEFERRED = sys.version_info >= (3, 14)


def annotations_of(code: Any) -> dict[str, Any]:
    """The annotations of a class or function, without those of its bases."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        found = get_annotations(code, format=Format.FORWARDREF)
        return {k: v.__forward_arg__ if type(v) is ForwardRef else v for k, v in found.items()}
    return inspect.get_annotations(code)
