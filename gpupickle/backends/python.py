"""The standard library's types.

Every load imports this module, so it imports the code that saves only when that is needed.
"""

import codecs
import collections
import copyreg
import operator
import os
import sys
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from gpupickle.errors import UnsafeError
from gpupickle.imports import imported, ours
from gpupickle.objects.recipes import Name
from gpupickle.objects.stubs import construct, is_stub, make_stub
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES
from gpupickle.unpickling.session import current_session

NUMPY_BOOL = Name("numpy", "bool_")  # NumPy 2 calls it `bool`, which NumPy 1 does not know


@TYPE_RULES.add("reduce", "builtins.module")
def reduce_module(module: ModuleType) -> Any:
    """Save a module by its name, unless it is one that cloudpickle would store by value."""
    from gpupickle.stored_code.own import is_registered

    if sys.modules.get(module.__name__) is not module or is_registered(module.__name__):
        return NotImplemented
    return Name("importlib", "import_module"), (module.__name__,)


@TYPE_RULES.add("reduce", "builtins.type")
def reduce_type(cls: type) -> Any:
    return NUMPY_BOOL if cls is np.bool_ else NotImplemented


@TYPE_RULES.add("reduce", "builtins.method")
def reduce_method(method: MethodType) -> Any:
    """Save a method that was bound by hand. Pickle would look up another by its name."""
    function, owner = method.__func__, method.__self__
    found = getattr(owner if isinstance(owner, type) else type(owner), function.__name__, None)
    if getattr(found, "__func__", found) is function:
        return NotImplemented
    # A descriptor such as scikit-learn's `available_if` shows a wrapper on the class. It looks at
    # the owner, which is still empty while a load makes one of its own attributes.
    if getattr(found, "__wrapped__", None) is function:
        is_held = any(value is method for value in getattr(owner, "__dict__", {}).values())
        if not is_held and getattr(owner, function.__name__, None) == method:
            return NotImplemented
    return Name("types", "MethodType"), (function, owner)


@NAME_RULES.add("use", "copyreg._reconstructor")
def reconstruct(cls: Any, base: Any, value: Any) -> Any:
    """Make an instance as protocols 0 and 1 do."""
    session = current_session()
    if not is_stub(cls):
        if session.runs_code or base is object:
            return copyreg._reconstructor(cls, base, value)  # type: ignore[attr-defined]
        if base not in (dict, list, set, frozenset, tuple, str, int, float, bytes):
            raise UnsafeError(f"it is not safe: it makes an instance by way of {base!r}")
        return copyreg._reconstructor(cls, base, session.call(base, (value,)))  # type: ignore[attr-defined]
    if value is None:
        return construct(cls, (), None, "new")
    return construct(Name("copyreg", "_reconstructor"), (cls, base, value), None, "call", like=cls)


@TYPE_RULES.add("after_load", "builtins.dict")
def follow_optimizer_state(state: dict[Any, Any]) -> None:
    is_state = type(state) is dict and "param_groups" in state
    if is_state and current_session().placer.placement.has_moved:
        ours("backends.torch.modules.follow_capturable")(state)


@NAME_RULES.add("use", "_codecs.encode")
def _encode(text: str, encoding: str = "utf-8") -> Any:
    """Make bytes as protocols 0 to 2 do. Any codec but theirs would be imported by name."""
    if encoding not in ("latin1", "latin-1") and not current_session().runs_code:
        raise ValueError(f"bytes are not pickled as {encoding!r}")
    return codecs.encode(text, encoding)


def _get_attribute(owner: Any, name: str, *default: Any) -> Any:
    """`getattr` for a file that is not trusted: it is one more name, which safe mode judges."""
    session = current_session()
    known = session.names.callable.get(id(owner))
    if known and isinstance(owner, type) and not is_stub(owner):
        if (
            owner.__module__.startswith("gpupickle.backends.")
            and name[:1] != "_"
            and name in vars(owner)
        ):
            return session.names.allow_call(getattr(owner, name))  # one of our replacements
        return session.names.find(owner.__module__, f"{owner.__qualname__}.{name}")
    if session.is_lazy or is_stub(owner):
        return make_stub("builtins", "getattr")(owner, name, *default)
    method = session.names.find(type(owner).__module__, f"{type(owner).__qualname__}.{name}")
    return method if is_stub(method) else MethodType(method, owner)


def set_attribute(owner: Any, name: str, value: Any) -> Any:
    """`setattr` for a file that is not trusted: only a tensor's attributes are saved so."""
    if is_stub(owner):
        return make_stub("builtins", "setattr")(owner, name, value)
    current_session().check_change(owner, {name: value})
    if not isinstance(owner, imported("torch", "Tensor") or ()):
        raise UnsafeError(f"it is not safe: it sets an attribute of a {type(owner).__name__}")
    vars(owner)[name] = value
    return None


@BACKENDS.add("resolve", "builtins", "__builtin__")
def resolve_builtin(module: str, qualname: str) -> Any:
    if current_session().runs_code:  # "__main__" is dill's name for that module's globals
        return vars(sys.modules["__main__"]) if qualname == "__main__" else NotImplemented
    return {"getattr": _get_attribute, "setattr": set_attribute}.get(qualname, NotImplemented)


@BACKENDS.add("resolve", "pathlib")
def resolve_path(module: str, qualname: str) -> Any:
    """Load another system's path as a pure one. Python 3.13 has paths in `pathlib._local`."""
    foreign = "PosixPath" if os.name == "nt" else "WindowsPath"
    pure = qualname == foreign and not current_session().is_lazy
    return current_session().names.original("pathlib", f"Pure{qualname}" if pure else qualname)


@NAME_RULES.add("check_call", "builtins.bytes", "builtins.bytearray")
def _is_given_its_contents(*args: Any) -> bool:
    """Allow only contents. A number would be a size to allocate, and a codec an import."""
    return all(type(arg) is bytes for arg in args) or args[1:] in (("latin-1",), ("latin1",))


@NAME_RULES.add(
    "check_call", *(f"builtins.{name}" for name in ("list", "tuple", "set", "frozenset", "dict"))
)
@NAME_RULES.add("check_call", "collections.OrderedDict", "collections.Counter")
def _is_given_a_container(*args: Any) -> bool:
    return all(type(arg) in (list, tuple, dict) for arg in args)


@NAME_RULES.add("check_call", "functools.partial")
def _needs_no_check(function: Any = None, *args: Any) -> bool:
    """Allow a partial only of an unchecked function, since no check would see it called."""
    known = current_session().names.callable.get(id(function))
    return known is not None and NAME_RULES.named(known[0]).check_call is None


@TYPE_RULES.add("check_state", "functools.partial")
def check_partial(partial: Any, state: Any) -> Any:
    if not (is_stub(partial) or state[0] is partial.func):
        raise UnsafeError("it is not safe: it swaps the function of a partial")
    return state


NAME_RULES.add("check_call", "copyreg.__newobj__", "copyreg.__newobj_ex__")(
    lambda *args: False
)  # but as opcodes
NAME_RULES.add("check_call", "builtins.str")(
    lambda *args: all(type(arg) is str for arg in args[:1])
)
NAME_RULES.add("check_call", "builtins.print")(lambda *args: False)  # skorch only refers to it
NAME_RULES.add("check_call", "_operator.getitem")(
    lambda *args: bool(args) and type(args[0]) in (list, tuple)
)

# What a lazy load needs to be real, to reach the arrays in a file.
_NEW: Any = copyreg.__newobj__, copyreg.__newobj_ex__  # type: ignore[attr-defined]
_CONTAINERS = bytes, bytearray, dict, list, tuple, collections.OrderedDict
for _real in object, *_CONTAINERS, *_NEW, operator.getitem:
    NAME_RULES.add("fallback", f"{_real.__module__}.{_real.__qualname__}")(_real)
