"""The one rule for which of the values that code refers to travel with it, and in what form.

A plain container or an array is left to the graph, where it gets placement and ties like any other.
Anything else is a definition of its own, and so fails alone if it cannot be saved or made again.
"""

import functools
import inspect
import os
import re
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.device_fields import is_device_name, is_device_text
from gpupickle.objects.pickled import pickled_parts
from gpupickle.objects.recipes import DeviceText
from gpupickle.objects.walk import Holders
from gpupickle.stored_code.absent import absent, is_absent, left_behind
from gpupickle.stored_code.credentials import scrubbed
from gpupickle.stored_code.functions import wrapping
from gpupickle.stored_code.load import ANY_PYTHON, Definition
from gpupickle.stored_code.makers import itself
from gpupickle.stored_code.own import is_code, travels
from gpupickle.stored_code.picklers import Reference, ValuePickler
from gpupickle.stored_code.reach import Reach, Role
from gpupickle.stored_code.uses import Use, is_module
from gpupickle.stored_code.values import Look

if TYPE_CHECKING:
    from gpupickle.stored_code.writer import Writer

_OF_A_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|val|valid)(?![a-z])")  # as X_train is


def is_data(value: Any) -> bool:
    """Whether a value is anything but code, a module, or the lack of a value."""
    is_other = is_code(value) or issubclass(type(value), type) or is_module(value)
    return not (is_other or is_absent(value) or wrapping(value))


class Values:
    """The values that the code of one save refers to."""

    def __init__(self, writer: "Writer", reach: Reach, root: Any, keep: frozenset[str]) -> None:
        self._writer, self._reach, self._root, self._keep = writer, reach, root, keep
        self._sealing: set[int] = set()

    def carried(self, use: Use, role: Callable[[], Role], is_lenient: bool) -> Any:
        """What is written for a value. Unless `is_lenient`, it is an error if that cannot be."""
        name, value, cls = use.name, use.value, type(use.value)
        is_kept = name in self._keep or use.label in self._keep
        if cls is str and is_device_name(name.lower()) and is_device_text(value):
            return DeviceText(value)
        if (cls in ATOMS and cls not in (str, bytes)) or not is_data(value):
            return value
        look = self._reach.look(name, value, role())
        if cls in ATOMS and look.secrets and not is_kept:
            return left_behind(name)
        is_large = look.is_data or (look.has_arrays and _OF_A_SPLIT.search(name))
        if is_large and role() is Role.TRAINING:
            # A look at the whole object may show that predicting needs this function after all.
            if not (is_kept or id(value) in self._held or role() > Role.TRAINING):
                return left_behind(name, "is data that only training code names")
            look = self._reach.follow(use)
        if is_kept:
            look = Look(environments=look.environments & {id(os.environ)}, is_plain=look.is_plain)
        if cls in ATOMS or (cls in (tuple, frozenset) and look.is_inline):
            return value
        if look.secrets or not look.is_plain:
            try:
                shares = not name.startswith("__")
                return self._sealed(use.label, value, look, shares=shares, remakes=is_lenient)
            except MemoryError:
                raise
            except Exception as error:  # or else the graph's pickler fails on it, and says where
                if is_lenient:
                    why = f"cannot be pickled ({type(error).__name__})"
                    return absent(f"{name} {why}, and so stayed behind when the model was saved")
        self._writer.outside[id(value)] = value
        return value

    def hint(self, hint: Any) -> tuple[Any, str]:
        """An annotation and its text. It brings no code that nothing else needs, and no secret."""
        if hint is None or type(hint) is str:
            return hint and scrubbed(hint), ""
        if type(hint) is type:
            return hint if self._reach.covers(hint) else hint.__name__, hint.__name__
        look = self._reach.look("", hint, Role.OTHER)
        text = "object" if look.secrets else inspect.formatannotation(hint)
        if look.secrets or not all(self._reach.covers(code) for code, _ in look.code):
            return text, ""
        try:
            return self._sealed("an annotation", hint, look), text
        except Exception:
            return text, ""

    def part(self, obj: Any) -> Reference | None:
        """The definition of a value's part, if other code has that part as a value of its own."""
        look = self._reach.look_if_any(obj)
        if id(obj) in self._sealing or not (type(obj) is TypeVar or (look and look.is_whole)):
            return None
        return self._sealed("a value", obj, look or Look(), shares=type(obj) is not TypeVar)

    def is_held(self, obj: Any) -> bool:
        """Whether the graph that is being written has an object anyway."""
        return not self._writer.in_annex and id(obj) in self._held

    @functools.cached_property
    def _held(self) -> dict[int, Any]:
        """All that the saved object holds. Any of its code that had yet to be met is met now."""

        def parts(obj: Any) -> Any:
            is_function = type(obj) is FunctionType
            return () if is_function else pickled_parts(obj, self._writer.reducer.peek)

        held = Holders(self._root, parts).seen
        for code in filter(travels, [*held.values(), *set(map(type, held.values()))]):
            self._reach.add(code)
        return held

    def _sealed(self, label: str, value: Any, look: Look, **options: bool) -> Reference:
        references = self._writer.references
        if id(value) not in references:
            self._sealing.add(id(value))
            try:
                references.setdefault(id(value), (value, self.seal(label, value, look, **options)))
            finally:
                self._sealing.discard(id(value))
        return references[id(value)][1]

    def seal(self, label: str, value: Any, look: Look, **options: bool) -> Reference:
        """Pickle a value now, as a definition."""
        pickler = ValuePickler(self._writer, label.rpartition(".")[2], look, **options)
        pickled = pickler.pickle((itself, (value,)))
        return Reference(lambda: (Definition, ("", label, ANY_PYTHON, None, *pickled)))
