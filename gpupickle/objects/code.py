"""Read the names and the annotations of functions and classes, without running them."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, ForwardRef

# From Python 3.14 on, annotations are worked out only when they are asked for, and so may use
# names that exist only for a type checker. Those are stored as text.
ARE_DEFERRED = sys.version_info >= (3, 14)


def within(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from within(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code names."""
    return {name for each in within(code) for name in each.co_names}


def annotations_of(code: Any) -> dict[str, Any]:
    """The annotations of a class or function, without those of its bases."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        found = get_annotations(code, format=Format.FORWARDREF)
        return {k: v.__forward_arg__ if type(v) is ForwardRef else v for k, v in found.items()}
    return inspect.get_annotations(code)
