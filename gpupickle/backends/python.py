"""The standard library's types, and our own."""

import codecs
import collections
import copyreg
import operator
import sys
from types import MethodType, ModuleType
from typing import Any

from gpupickle import state, stored
from gpupickle.missing import Missing, construct, is_stand_in
from gpupickle.records import Name
from gpupickle.registry import FALLBACKS, NAMERS, REDUCERS, REPAIRS, REPLACEMENTS


@REDUCERS.add("builtins.module")
def reduce_module(module: ModuleType) -> Any:
    if sys.modules.get(module.__name__) is not module:
        return NotImplemented
    return Name("importlib", "import_module"), (module.__name__,)


@REDUCERS.add("builtins.method")
def reduce_method(method: MethodType) -> Any:
    """Pickle looks a method up by name, which finds another if it was bound by hand."""
    function, owner = method.__func__, method.__self__
    found = getattr(owner if isinstance(owner, type) else type(owner), function.__name__, None)
    if getattr(found, "__func__", found) is function:
        return NotImplemented
    return Name("types", "MethodType"), (function, owner)


@REPLACEMENTS.add("copyreg._reconstructor")
def reconstruct(cls: Any, base: Any, value: Any) -> Any:
    """How protocols 0 and 1 make an instance."""
    if not is_stand_in(cls):
        return copyreg._reconstructor(cls, base, value)  # type: ignore[attr-defined]
    if value is None:
        return construct(cls, (), None, "new")
    return construct(Name("copyreg", "_reconstructor"), (cls, base, value), None, "call", like=cls)


@NAMERS.add("gpupickle.stored.keras_model")
def name_keras_model(stand_in: Any) -> Any:
    from gpupickle.backends.keras import name_stored_model

    return name_stored_model(stand_in)


@REPAIRS.add(f"gpupickle.{state.KEY}")
def repair_portable_net(net: Any, packed: Any) -> Any:
    """A stand-in has no `__setstate__` to unpack its state."""
    return (
        state.unpack(net, packed)
        if isinstance(net, Missing) and state.is_packed(packed)
        else packed
    )


def _encode(text: str, encoding: str) -> bytes:
    """How protocols 0 to 2 spell bytes. Any other codec would be imported by name."""
    if encoding not in ("latin1", "latin-1"):
        raise ValueError(f"bytes are not pickled as {encoding!r}")
    return codecs.encode(text, "latin-1")


# What an inert load needs to be real, to reach the arrays in a file.
FALLBACKS.builtin.update(
    {
        "builtins.object": object,
        "builtins.bytes": bytes,
        "builtins.bytearray": bytearray,
        "builtins.dict": dict,
        "builtins.list": list,
        "builtins.tuple": tuple,
        "collections.OrderedDict": collections.OrderedDict,
        "copyreg.__newobj__": copyreg.__newobj__,  # type: ignore[attr-defined]
        "copyreg.__newobj_ex__": copyreg.__newobj_ex__,  # type: ignore[attr-defined]
        "_codecs.encode": _encode,
        "_operator.getitem": operator.getitem,
        "gpupickle.stored.Definition": stored.Definition,
        "gpupickle.stored.use": stored.use,
    }
)
