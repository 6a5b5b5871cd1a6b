"""The standard library's types, and our own."""

import codecs
import collections
import copyreg
import operator
import os
import sys
from types import MethodType, ModuleType
from typing import Any

from gpupickle import stored
from gpupickle.errors import UnsafeError
from gpupickle.imports import imported
from gpupickle.mixin import state
from gpupickle.objects.recipes import Name
from gpupickle.objects.stand_ins import Missing, construct, is_stand_in, stand_in
from gpupickle.registry import (
    FALLBACKS,
    GUARDS,
    NAMERS,
    REDUCERS,
    REPAIRS,
    REPLACEMENTS,
    RESOLVERS,
    STANDS_FOR,
)
from gpupickle.unpickling.session import current_session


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
    session = current_session()
    if not is_stand_in(cls):
        if session.runs_code or base is object:
            return copyreg._reconstructor(cls, base, value)  # type: ignore[attr-defined]
        if base not in (dict, list, set, frozenset, tuple, str, int, float, bytes):
            raise UnsafeError(f"it is not safe: it makes an instance by way of {base!r}")
        return copyreg._reconstructor(cls, base, session.machine.call(base, (value,)))  # type: ignore[attr-defined]
    if value is None:
        return construct(cls, (), None, "new")
    return construct(Name("copyreg", "_reconstructor"), (cls, base, value), None, "call", like=cls)


@NAMERS.add("gpupickle.stored.keras_model")
def name_keras_model(stub: Any) -> Any:
    from gpupickle.backends.keras import name_stored_model

    return name_stored_model(stub)


@REPAIRS.add(f"gpupickle.{state.KEY}")
def repair_portable_net(net: Any, packed: Any) -> Any:
    """A stand-in has no `__setstate__` to unpack its state."""
    return (
        state.unpack(net, packed)
        if isinstance(net, Missing) and state.is_packed(packed)
        else packed
    )


@REPLACEMENTS.add("_codecs.encode")
def _encode(text: str, encoding: str = "utf-8") -> Any:
    """How protocols 0 to 2 spell bytes. Any other codec would be imported by name."""
    if encoding not in ("latin1", "latin-1") and not current_session().runs_code:
        raise ValueError(f"bytes are not pickled as {encoding!r}")
    return codecs.encode(text, encoding)


@STANDS_FOR.add("builtins.getattr")
def _get_attribute(owner: Any, name: str, *default: Any) -> Any:
    """`getattr` for a file that is not trusted: it is one more name, which the policy judges."""
    session = current_session()
    known = session.vouched.get(id(owner))
    if known and isinstance(owner, type) and not is_stand_in(owner):
        if (
            owner.__module__.startswith("gpupickle.backends.")
            and name[:1] != "_"
            and name in vars(owner)
        ):
            return session.vouch(getattr(owner, name))  # one of our replacements
        return session.find(owner.__module__, f"{owner.__qualname__}.{name}")
    if session.policy.inert or is_stand_in(owner):
        return stand_in("builtins", "getattr")(owner, name, *default)
    method = session.find(type(owner).__module__, f"{type(owner).__qualname__}.{name}")
    return method if is_stand_in(method) else MethodType(method, owner)


@STANDS_FOR.add("builtins.setattr")
def set_attribute(owner: Any, name: str, value: Any) -> Any:
    """`setattr` for a file that is not trusted: only a tensor's attributes are spelled so."""
    machine = current_session().machine
    if is_stand_in(owner):
        return stand_in("builtins", "setattr")(owner, name, value)
    machine.check_own(owner)
    if not isinstance(owner, imported("torch", "Tensor") or ()):
        raise UnsafeError(f"it is not safe: it sets an attribute of a {type(owner).__name__}")
    machine.check_state(owner, {name: value})
    vars(owner)[name] = value
    return None


@RESOLVERS.add("builtins", "__builtin__")
def resolve_builtin(module: str, qualname: str) -> Any:
    if current_session().runs_code:  # "__main__" is dill's name for that module's globals
        return vars(sys.modules["__main__"]) if qualname == "__main__" else NotImplemented
    return {"getattr": _get_attribute, "setattr": set_attribute}.get(qualname, NotImplemented)


@RESOLVERS.add("pathlib")
def resolve_path(module: str, qualname: str) -> Any:
    """Another system's path can only be a pure one. Python 3.13 has them in `pathlib._local`."""
    foreign = "PosixPath" if os.name == "nt" else "WindowsPath"
    pure = qualname == foreign and not current_session().policy.inert
    return current_session().original("pathlib", f"Pure{qualname}" if pure else qualname)


@GUARDS.add("builtins.bytes", "builtins.bytearray")
def _is_given_its_contents(*args: Any) -> bool:
    """A number would be a size to allocate, and any other codec would be imported by name."""
    return all(type(arg) is bytes for arg in args) or args[1:] in (("latin-1",), ("latin1",))


@GUARDS.add(*(f"builtins.{name}" for name in ("list", "tuple", "set", "frozenset", "dict")))
@GUARDS.add("collections.OrderedDict", "collections.Counter")
def _is_given_a_container(*args: Any) -> bool:
    return all(type(arg) in (list, tuple, dict) for arg in args)


@GUARDS.add("functools.partial")
def _needs_no_guard(function: Any = None, *args: Any) -> bool:
    """Whatever holds a partial may call it, and no guard would see that."""
    known = current_session().vouched.get(id(function))
    return known is not None and GUARDS.named(known[0]) is None


@REPAIRS.add("functools.partial")
def repair_partial(partial: Any, state: Any) -> Any:
    if not (current_session().runs_code or is_stand_in(partial) or state[0] is partial.func):
        raise UnsafeError("it is not safe: it swaps the function of a partial")
    return state


GUARDS.add("copyreg.__newobj__", "copyreg.__newobj_ex__")(lambda *args: False)  # but as opcodes
GUARDS.builtin["builtins.str"] = lambda *args: all(type(arg) is str for arg in args[:1])
GUARDS.builtin["builtins.print"] = lambda *args: False  # skorch only refers to it
GUARDS.builtin["_operator.getitem"] = lambda *args: bool(args) and type(args[0]) in (list, tuple)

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
        "_operator.getitem": operator.getitem,
        "gpupickle.stored.Definition": stored.Definition,
        "gpupickle.stored.use": stored.use,
    }
)
