"""Decide, for each class and function in an object, whether its code goes into the file.

What cannot be imported is stored in the graph, as a `Definition`. What the user's own modules have
stays in the graph by name, and its definitions go into an annex, which a plain unpickler discards.
An object of library classes alone gets no further than this module.
"""

import functools
import sys
from collections.abc import Collection
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from gpupickle.imports import import_ours
from gpupickle.objects.recipes import Call
from gpupickle.stored_code.load import use
from gpupickle.stored_code.own import CACHED, is_code, is_own_module, name_of_builtin, needs_storing

if TYPE_CHECKING:
    from gpupickle.stored_code.writer import Writer


class Definitions:
    """The code that one save stores.

    `keep` is ``keep_globals``. With `is_lenient`, a value that cannot be pickled stays behind even
    if a script's code needs it, as it always does for a module's.
    """

    def __init__(self, root: Any, reducer: Any, keep: Collection[str], is_lenient: bool) -> None:
        self._arguments = root, reducer, keep, is_lenient

    @functools.cached_property
    def writer(self) -> "Writer":
        made: Writer = import_ours("stored_code.writer").Writer(*self._arguments)
        return made

    @property
    def needs_annex(self) -> bool:
        return "writer" in vars(self) and bool(self.writer.exports)

    def close(self) -> tuple[list[Any], list[Any]]:
        """Return the code that had no source, and all that the code names. Let go of the rest."""
        return vars(self).pop("writer").close() if "writer" in vars(self) else ([], [])

    def reduce(self, obj: Any, reduced: Any) -> Any:
        """The reduction of a class, a function or a module, given the one that pickle would use."""
        if (
            type(obj) is ModuleType
            and is_own_module(obj.__name__)
            and sys.modules[obj.__name__] is obj
        ):
            self.writer.add_module(obj)
        is_by_name = type(obj) is CACHED or (type(reduced) is str and isinstance(obj, type))
        if reduced is not NotImplemented and not is_by_name:
            return reduced
        if type(obj) is CodeType:
            return Call(use, self.writer.refer(obj))
        if not is_code(obj):
            return name_of_builtin(obj) or reduced
        if needs_storing(obj):
            return Call(use, self.writer.add(obj))
        if is_own_module(str(obj.__module__)):
            self.writer.add_by_name(obj)
        return reduced
